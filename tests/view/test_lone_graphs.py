"""A graph with no report tells what its report would."""

import dataclasses
import re
import shutil
from pathlib import Path

import pytest

from mx_rec.compat import tf
from mx_rec.core.embedding import sparse_lookup
from mx_rec.graph.kinds import NOT_NAMED
from mx_rec.graph.modifier import GraphModifierHook, modify_graph_and_start_emb_cache
from mx_rec.graph.report import Report
from mx_rec.monitor.profiler import ProfilerHook
from mx_rec.util.initialize import init
from tests.rewrite.harness import dataset, parsed, train_op, trained
from tests.support.models import loss_of, make_table, started_session
from tests.view.models import MODELS, graph_command, two_lookups


def unordered(lookup):
    """A GraphDef sorts an op's control inputs, which changes the order of a walk."""
    return dataclasses.replace(lookup, swap_ops=tuple(sorted(lookup.swap_ops)))


def inferred(path):
    report = Report.from_json(graph_command(path, "--json", "--html", "page.html"))
    return Report(tuple(map(unordered, report.lookups)), report.pipelines)


def written(definition):
    Path("graph.pb").write_bytes(definition.SerializeToString())
    return "graph.pb"


def knowable(report):
    """Without what a graph does not record."""
    report = Report.from_json(report.to_json().replace(NOT_NAMED, ""))
    unknown = {"left_because": None, "rewired": (), "step_cap": None, "dump": None}
    pipelines = tuple(dataclasses.replace(each, **unknown) for each in report.pipelines)
    return Report(tuple(map(unordered, report.lookups)), pipelines)


def events_in(run):
    (file,) = Path("logs", run).iterdir()
    return [event for event in tf.train.summary_iterator(str(file)) if event.graph_def]


@pytest.mark.parametrize("model", MODELS)
def test_the_inferred_report_is_the_real_one(model, graph):
    MODELS[model]()
    report = modify_graph_and_start_emb_cache()
    assert inferred(written(graph.as_graph_def())) == knowable(report)


@pytest.mark.parametrize("is_profiled", [False, True])
@pytest.mark.parametrize(
    ("kind", "first"), [("one_shot", "OneShotIterator"), ("initializable", "BatchDatasetV2")]
)
def test_a_way_starts_at_the_programs_dataset(graph, kind, first, is_profiled):
    init(max_steps=2)
    trained(parsed(getattr(tf.data, f"make_{kind}_iterator")(dataset()).get_next()))
    if is_profiled:
        ProfilerHook().begin()
    report = modify_graph_and_start_emb_cache()
    path = written(graph.as_graph_def())
    assert inferred(path) == knowable(report)
    assert re.search(f"dataset +{first}\n +way +IteratorGetNext\n", graph_command(path))


def test_a_dump_of_version_1_opens_with_its_report_and_without():
    data = Path(__file__).with_name("version_1")
    report = Report.from_json((data / "report.json").read_bytes())
    assert inferred(data / "new_graph.pb") == knowable(report)
    shutil.copy(data / "report.json", "report.json")
    shutil.copy(data / "new_graph.pb", "new_graph.pbtxt")
    assert Report.from_json(graph_command(".", "--json")) == report


def test_each_lookup_in_the_step_has_its_reason():
    MODELS["shared_hash"]()
    report = modify_graph_and_start_emb_cache(dump_graph=True)
    assert "Lookup 'merged_lookup' keeps 2 more in the step" in str(report)
    for path in ("export_graph", "export_graph/new_graph.pbtxt"):
        _, alone, cause, same_table, other_table, _ = graph_command(path).split("\n\n")
        assert "because" not in alone
        assert re.search(r"because +merged_lookup/keys .*'shift', which reads a variable", cause)
        assert re.search("shares table 'merged'.* lookup merged_lookup, whose keys", same_table)
        assert re.search("with those of table 'merged'.* lookup merged_lookup,", other_table)


def test_a_lookup_that_no_pipeline_feeds_has_its_reason():
    MODELS["left_alone"]()
    modify_graph_and_start_emb_cache(dump_graph=True)
    _, orphan, left, _ = graph_command().split("\n\n")
    assert "OrphanLookupKeySlicerHook" in orphan
    assert "Not rewritten: its iterator is also used by" in left.partition("because")[2]


def test_an_imported_graph_gives_each_copys_lookups(graph):
    two_lookups()
    report = modify_graph_and_start_emb_cache()
    with tf.Graph().as_default() as importing:
        for scope in ("a", "b"):
            tf.import_graph_def(graph.as_graph_def(), name=scope)
    assert [each.moved for each in inferred(written(importing.as_graph_def())).lookups] == [
        tuple(f"{scope}/{name}" for name in each.moved) for scope in "ab" for each in report.lookups
    ]


def test_a_pruned_graph_keeps_its_lookups(graph):
    two_lookups()
    modify_graph_and_start_emb_cache()
    pruned = tf.graph_util.extract_sub_graph(graph.as_graph_def(), ["loss"])
    assert [each.name for each in inferred(written(pruned)).lookups] == ["parsed", "shifted"]


def test_a_second_rewrites_dump_says_what_it_leaves_out(graph):
    two_lookups()
    first = modify_graph_and_start_emb_cache()
    ids = parsed(tf.data.make_initializable_iterator(dataset()).get_next())
    sparse_lookup(make_table("later"), ids, is_train=False)
    second = modify_graph_and_start_emb_cache(dump_graph=True)
    assert "leaves out an earlier rewrite" in graph_command("--html", "page.html")
    both = knowable(first).lookups + knowable(second).lookups
    assert inferred(written(graph.as_graph_def())).lookups == both


@pytest.mark.estimator
def test_estimators_files_start_each_way_at_the_programs_dataset():
    def model_fn(features, mode):
        loss = loss_of(sparse_lookup(make_table(), parsed(features)))
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train_op(loss))

    hook = GraphModifierHook()
    tf.estimator.Estimator(model_fn, "model").train(dataset, [hook], steps=1)
    for path in ("model", "model/graph.pbtxt", "model/model.ckpt-1.meta"):
        assert inferred(path) == knowable(hook.report)
    way = r"dataset +BatchDatasetV2\n +way +IteratorGetNext\n +-> parse "
    assert re.search(way, graph_command("model"))


@pytest.mark.parametrize("as_text", [False, True])
def test_a_saved_model_opens_and_goes_to_tensorboard(as_text):
    text = tf.placeholder(tf.string, [None], "text")
    sparse_lookup(make_table(), parsed({"text": text}), is_train=False, name="served")
    builder = tf.saved_model.Builder("model")
    with started_session() as session:
        builder.add_meta_graph_and_variables(session, ["serve"], strip_default_attrs=True)
        builder.add_meta_graph(["other"])
    builder.save(as_text)
    Path("model/fingerprint.pb").touch()  # Later releases of TensorFlow write one.

    printed = graph_command("model", "--tensorboard", "logs", "--html", "page.html")
    assert "the first of the file's 2 graphs" in printed
    assert re.search(r"way +text \(Placeholder\)\n +-> parse .*\n +-> served/keys", printed)
    assert "needs 'text', which is a placeholder" in printed.partition("because")[2]
    (event,) = events_in("graph")
    assert "served/keys" in {node.name for node in tf.GraphDef.FromString(event.graph_def).node}
