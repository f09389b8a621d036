// Saving and restoring. See engine/checkpoint/{save,restore}.h.

#include "engine/base/weak_registry.h"
#include "engine/checkpoint/rec_sdk/saved_table.h"
#include "engine/checkpoint/restore.h"
#include "engine/checkpoint/save.h"
#include "engine/checkpoint/settings.h"
#include "tf/kernel.h"

namespace mxrec::tf {
namespace {

using checkpoint::Contents;
using checkpoint::StagedRestore;

// Each belongs to the tensor that holds its number, so a step that fails frees it.
auto& staged_restores = *new WeakRegistry<StagedRestore>;

Contents ContentsOf(const Tensor& tensor) {
  const int32_t number = tensor.scalar<int32_t>();
  if (number < 0 || number > static_cast<int32_t>(Contents::kRowsAndHistory)) {
    Fail(Code::kInvalidArgument, "The graph asks for a restore of kind ", number,
         ", which is unknown. Upgrade mx_rec.");
  }
  return static_cast<Contents>(number);
}

void WriteShard(Context& context) {
  context.output_text(0, checkpoint::WriteShard(*context.table(0), context.input(1).text(),
                                                checkpoint::SavesInFull()));
}

void CommitShards(Context& context) {
  context.output_text(0, checkpoint::CommitShards(context.input(0).text(), context.input(1).text(),
                                                  context.input(2).text()));
}

void FinishSave(Context& context) {
  std::vector<std::string> manifests;
  for (int i = 1; i < context.inputs(); ++i) manifests.push_back(context.input(i).text());
  checkpoint::FinishSave(context.input(0).text(), manifests);
}

void HasSaved(Context& context) {
  *context.output<bool>(0, {}) = checkpoint::HasSaved(
      context.input(0).text(), context.input(1).text(), context.input(2).scalar<bool>());
}

void RecSdkEntry(Context& context) {
  context.output_text(
      0, checkpoint::rec_sdk::EntryOf(context.input(0).text(), context.input(1).text()));
}

void WithKeyType(Context& context) {
  const auto type = context.input(3).scalar<bool>() ? checkpoint::KeyType::kString
                                                    : checkpoint::KeyType::kInteger;
  context.output_text(0, checkpoint::WithKeyType(context.input(0).text(), context.input(1).text(),
                                                 context.input(2).text(), type));
}

void PrefixToRestore(Context& context) {
  context.output_text(0, checkpoint::PrefixToRestore(context.input(0).text()));
}

void StageRestore(Context& context) {
  const auto restore =
      std::make_shared<StagedRestore>(context.table(0), context.input(1).text(),
                                      context.input(2).text(), ContentsOf(context.input(3)));
  *context.output<int64_t>(0, {}, restore) = staged_restores.Add(restore);
}

void Install(Context& context) {
  const auto number = context.input(0).scalar<int64_t>();
  if (const auto restore = staged_restores.Take(number)) return restore->Install();
  Fail(Code::kFailedPrecondition, "Restore ", number,
       " is not staged. A table's restore ops must run in one step and on one device.");
}

void SavedCounter(Context& context) {
  auto counters = checkpoint::ParseManifest(context.input(0).text(), "").counters;
  const bool is_taken = ContentsOf(context.input(1)) != Contents::kRowsAndHistory;
  *context.output<int64_t>(0, {}) = is_taken ? counters[context.input(2).text()] : 0;
}

const bool kCheckpointOpsRegistered[] = {
    StatefulOp<WriteShard>("MxRecWriteShard", {"handle: int64", "prefix: uint8"}, {"shard: uint8"}),
    StatefulOp<CommitShards>("MxRecCommitShards",
                             {"prefix: uint8", "shards: uint8", "counters: uint8"},
                             {"manifest: uint8"}),
    StatefulOp<FinishSave>("MxRecFinishSave", {"prefix: uint8", "manifests: T * uint8"}, {}),
    StatefulOp<HasSaved>("MxRecHasSaved", {"prefix: uint8", "table: uint8", "required: bool"},
                         {"is_saved: bool"}),
    StatefulOp<RecSdkEntry>("MxRecRecSdkEntry", {"prefix: uint8", "table: uint8"},
                            {"entry: uint8"}),
    StatefulOp<WithKeyType>("MxRecWithKeyType",
                            {"manifest: uint8", "prefix: uint8", "table: uint8", "is_string: bool"},
                            {"typed: uint8"}),
    StatefulOp<PrefixToRestore>("MxRecPrefixToRestore", {"prefix: uint8"}, {"chosen: uint8"}),
    StatefulOp<StageRestore>(
        "MxRecStageRestore",
        {"handle: int64", "prefix: uint8", "manifest: uint8", "contents: int32"},
        {"staged: int64"}),
    StatefulOp<Install>("MxRecInstall", {"staged: int64"}, {}),
    PureOp<SavedCounter>("MxRecSavedCounter",
                         {"manifest: uint8", "contents: int32", "counter: uint8"},
                         {"value: int64"}),
};

}  // namespace
}  // namespace mxrec::tf
