#include "engine/ranks/wire.h"

#include <algorithm>

#include "engine/ranks/packing.h"

namespace mxrec {
namespace {

constexpr int kHeaderTag = 0;
constexpr int kPayloadTags = 32767;  // The least that MPI promises.
constexpr size_t kMostInlineBytes = 1024;

Bytes CopyOf(std::string_view text) {
  const Bytes bytes = Bytes::Allocate(text.size());
  std::copy(text.begin(), text.end(), bytes.data.get());
  return bytes;
}

}  // namespace

Wire::Wire(std::unique_ptr<Network> network, int rank, int ranks)
    : network_(std::move(network)), rank_(rank), peers_(ranks) {}

void Wire::Send(int peer, bool on_demand, const std::string& body, const std::vector<Bytes>& pieces,
                const Network::Hold& hold, bool at_once) {
  std::string header;
  std::vector<Message::Piece> payloads;
  Pack(header, 4 * rank_ + 2 * at_once + on_demand);
  Pack(header, peers_.at(peer).headers_sent++);
  Pack(header, body);
  for (const Bytes& piece : pieces) {
    Pack(header, piece.size);
    if (piece.size <= kMostInlineBytes) {
      header.append(piece.as<char>(), piece.size);
      continue;
    }
    int& tag = peers_[peer].last_tag;
    payloads.push_back({piece, tag = tag % kPayloadTags + 1});
    Pack(header, tag);
  }
  network_->Send(CopyOf(header), peer, kHeaderTag, hold);
  bytes_sent_ += header.size();
  for (const Message::Piece& payload : payloads) {
    network_->Send(payload.bytes, peer, payload.tag, hold);
    bytes_sent_ += payload.bytes.size;
  }
}

void Wire::Collect(int sender, const Message::Piece& piece, const Bytes& into,
                   const Network::Hold& hold) {
  if (piece.tag == 0) {
    std::copy_n(piece.bytes.data.get(), into.size, into.data.get());
    return;
  }
  network_->Receive(into, sender, piece.tag, hold);
  bytes_received_ += into.size;
}

std::vector<Message> Wire::Poll() {
  for (;;) {
    const Network::Hold hold = std::make_shared<char>();
    const std::optional<Bytes> header = network_->ReceiveAny(kHeaderTag, hold);
    if (!header) break;
    headers_.push_back({*header, hold});
  }
  network_->Progress();
  // One that is cut off halfway must not hold up those of other ranks.
  for (auto header = headers_.begin(); header != headers_.end();) {
    if (!header->transfers.expired()) {
      ++header;
      continue;
    }
    const Bytes whole = header->content;
    header = headers_.erase(header);
    OpenInOrder(whole);
  }
  std::vector<Message> arrived;
  for (auto entry = messages_.begin(); entry != messages_.end();) {
    auto& waiting = entry->second;
    for (; !waiting.empty() && waiting.front().transfers.expired(); waiting.pop_front()) {
      arrived.push_back(std::move(waiting.front().content));
    }
    entry = waiting.empty() ? messages_.erase(entry) : std::next(entry);
  }
  return arrived;
}

void Wire::OpenInOrder(const Bytes& header) {
  Unpacker fields({header.as<char>(), header.size});
  Peer& sender = peers_.at(fields.Number() / 4);
  sender.early_headers[fields.Number()] = header;
  while (const auto next = sender.early_headers.extract(sender.headers_opened)) {
    ++sender.headers_opened;
    Open(next.mapped());
  }
}

void Wire::Open(const Bytes& header) {
  bytes_received_ += header.size;
  Unpacker fields({header.as<char>(), header.size});
  const int64_t origin = fields.Number();
  fields.Number();  // Its place in the sender's order.
  Message message{static_cast<int>(origin / 4), origin % 2 != 0, fields.Text(), {}};
  const Network::Hold hold = std::make_shared<char>();
  while (!fields.is_empty()) {
    const auto size = static_cast<size_t>(fields.Number());
    if (size <= kMostInlineBytes) {
      message.pieces.push_back({CopyOf(fields.Take(size))});
      continue;
    }
    Message::Piece& piece = message.pieces.emplace_back();
    piece.bytes.size = size;
    piece.tag = static_cast<int>(fields.Number());
    if (message.on_demand && (origin & 2) == 0) continue;
    piece.bytes = Bytes::Allocate(size);
    Collect(message.sender, piece, piece.bytes, hold);
    piece.tag = 0;
  }
  auto& waiting = messages_[message.sender];
  waiting.push_back({std::move(message), hold});
}

}  // namespace mxrec
