"""The status texts that `/dcw/status` returns for a prompt."""

import pytest

from devtools.server import build_tiny_graph, serve


def build_sampling_graph(server, text, sampler_settings):
    """One Reporter, whose id is returned, and a KSampler for each of `sampler_settings`."""
    graph, values = build_tiny_graph("SD15", steps=2)
    values["model"] = graph.add("DevDCWReporter", model=values["model"], text=text)
    for settings in sampler_settings:
        graph.add(
            "DevSink", value=[server.add_with_defaults(graph, "KSampler", values | settings), 0]
        )
    return graph, values["model"][0]


def run_and_get_texts(server, graph):
    prompt_id = server.queue_prompt(graph)
    events = dict(server.wait_for_history(prompt_id)["status"]["messages"])
    query = {"prompt_id": prompt_id, "cached": events["execution_cached"]["nodes"]}
    return server.post("/dcw/status", query).json()["texts"]


def test_cached_and_fresh_runs_are_counted_together(server):
    graph, key = build_sampling_graph(server, "Counted", [{"seed": 1}])
    assert run_and_get_texts(server, graph) == {key: "Counted"}
    graph, _ = build_sampling_graph(server, "Counted", [{"seed": 1}, {"seed": 2}])
    assert run_and_get_texts(server, graph) == {key: "2 runs: Counted"}
    graph, _ = build_sampling_graph(server, "Counted", [{"seed": 3}])
    assert run_and_get_texts(server, graph) == {key: "Counted"}


def test_lru_cache_hit_restores_its_status():
    with serve(arguments=["--cache-lru", "100"]) as server:
        first, key = build_sampling_graph(server, "First", [{}])
        second, _ = build_sampling_graph(server, "Second", [{}])
        texts = [run_and_get_texts(server, graph)[key] for graph in (first, second, first)]
        assert texts == ["First", "Second", "First"]
        assert len(server.model_calls) == 4


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Equal", ["6 runs: Equal"]),
        ("Seed {seed}", ["Seed 0", "Seed 1", "Seed 2", "3 runs: Ran with other settings too"]),
    ],
)
def test_repeated_statuses_are_aggregated(server, text, expected):
    seeds = {"seed": ["seeds", 0]}
    graph, key = build_sampling_graph(server, text, [seeds])
    graph["seeds"] = {"class_type": "DevRange", "inputs": {"count": 6}}
    assert run_and_get_texts(server, graph)[key].splitlines() == expected


def test_cycle_among_unused_nodes_is_tolerated(server):
    graph, key = build_sampling_graph(server, "Beside a cycle", [{}])
    graph["cycle"] = {"class_type": "LatentFlip", "inputs": {"samples": ["cycle", 0]}}
    assert run_and_get_texts(server, graph) == {key: "Beside a cycle"}


def test_unknown_prompt_is_not_found(server):
    assert server.post("/dcw/status", {"prompt_id": "unknown"}).status_code == 404
