import networkx as nx
import pytest

import elsewise as ew
from elsewise.graphs.text import graph_text
from elsewise.io.graphs import as_graph


@pytest.mark.parametrize("ending", ["dot", "gml", "csv", "tsv"])
def test_a_graph_survives_a_file(tmp_path, ending):
    graph = nx.DiGraph()
    graph.add_edge("âge: moyen", 'say "hi", twice', probability=0.75, weight=-1.5)
    graph.add_edge("=x", "007", probability=1.0, weight=2e-9)
    graph.add_edge("node", "NA", probability=0.5, weight=3.0)
    graph.add_node("alone")
    ew.write_graph(graph, tmp_path / f"graph.{ending}")
    assert nx.utils.graphs_equal(ew.read_graph(tmp_path / f"graph.{ending}"), graph)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "a.dot",
            "digraph G {\n node [shape=box]; // note\n a -> b -> c\n subgraph s { a -> {c d} "
            "}\n}\n",
        ),
        ("a.csv", "Edges\n\nSource;Target\r\na;b\nb;c\na;c\na;d\n"),
        ("a.csv", "effect,cause\nb,a\nc,b\nc,a\nd,a\n"),
    ],
)
def test_graph_files_as_people_write_them(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    graph = ew.SCM(str(tmp_path / name)).graph
    assert set(graph.edges) == {("a", "b"), ("b", "c"), ("a", "c"), ("a", "d")} and len(graph) == 4


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.dot", "graph { a -- b }", "not a DOT digraph"),
        ("a.dot", "digraph { a -> b [dir=both] }", "dir=both"),
        ("a.csv", "a,b\nb,c\n", "'cause' and 'effect'"),
        ("a.gml", "graph [", "Cannot read"),
    ],
)
def test_a_doubtful_graph_file_is_refused(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(ew.InputError, match=message):
        ew.read_graph(tmp_path / name)


def test_graph_text_round_trips():
    graph = as_graph('body mass, "dose, mg" -> b; b -> c, d\nalone')
    assert set(graph.pred["b"]) == {"body mass", "dose, mg"} and set(graph["b"]) == {"c", "d"}
    assert nx.utils.graphs_equal(as_graph(graph_text(graph)), graph)
