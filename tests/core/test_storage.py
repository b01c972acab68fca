import json
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from safetensors.numpy import save_file

from dcw_core import DEFAULT, Constant, Piecewise, Table, Variance, storage

FIXTURES = Path(__file__).parents[1] / "fixtures"
TABLE = Table(
    levels=2,
    family="SD15 diffusion",
    sampler_name="euler",
    times=[0.9, 0.7, 0.25],
    lambdas=[[0.01, 0.02, 0.05], [0.015, 0.0, -0.03]],
)
TEXT = storage.to_text(TABLE)


def test_version_1_loads_unchanged():
    assert storage.load(FIXTURES / "schedule_v1.safetensors") == TABLE
    assert storage.from_text((FIXTURES / "schedule_v1.json").read_text()) == TABLE
    strategies = (FIXTURES / "strategies_v1.jsonl").read_text().splitlines()
    assert [storage.from_text(line) for line in strategies] == [
        Variance(low=0.062, high=0.004, form="adaptive", family="Flux flow"),
        Piecewise(low=0.05, high=0.01, form="literal", threshold=0.4, wavelet="db2", levels=2),
        Constant(low=-0.01, high=0.002, form="adaptive", start_percent=0.1, end_percent=0.9),
    ]


def test_version_2_loads_unchanged():
    text = (FIXTURES / "schedule_v2.json").read_text().strip()
    table = storage.from_text(text)
    assert (table.loras, table.cfg, len(table.mu2)) == (("détail.safetensors",), 7, 4)
    added = {"version": 3, "is_residual": False}
    assert json.loads(storage.to_text(table)) == json.loads(text) | added


def test_version_3_loads_unchanged():
    text = (FIXTURES / "schedule_v3.json").read_text().strip()
    assert storage.from_text(text).is_residual
    assert storage.to_text(storage.from_text(text)) == text


def test_fingerprint_is_stored_beside_the_schedule(tmp_path):
    path = storage.save(TABLE, tmp_path, "a", fingerprint := torch.eye(3))
    assert storage.load(path) == TABLE
    assert torch.equal(storage.load_fingerprint(path), fingerprint)
    with pytest.raises(ValueError, match="has no fingerprint"):
        storage.load_fingerprint(storage.save(TABLE, tmp_path, "a"))


numbers = st.floats(-1, 1)
rows = st.tuples(st.tuples(numbers, numbers))
schedules = st.one_of(
    st.builds(Variance, low=numbers, form=st.sampled_from(Variance.forms), family=st.text("aé λ")),
    st.builds(Piecewise, high=numbers, threshold=st.floats(0, 1), levels=st.integers(1, 4)),
    st.builds(
        Table,
        sampler_name=st.just("heun"),
        times=st.just([1.0, 0.5]),
        lambdas=rows,
    ),
    st.builds(
        Table,
        sampler_name=st.just("euler"),
        sampler_options=st.just("eta 0.5"),
        times=st.just([1.0, 0.0]),
        lambdas=rows,
        mu1=rows,
        mu2=rows,
        loras=st.lists(st.text("aé“, "), max_size=2),
        cfg=numbers,
        gain=numbers,
    ),
    st.just(DEFAULT),
)


@given(schedules)
@example(Variance(family="a  b"))
def test_text_and_file_round_trip(tmp_path, schedule):
    assert storage.from_text(storage.to_text(schedule)) == schedule
    assert storage.load(storage.save(schedule, tmp_path, "a")) == schedule


@pytest.mark.parametrize(
    "pasted",
    [
        f"\ufeff  {TEXT}\r\n",
        f"```json\n{TEXT}\n```",
        f"Here is my table:\n```JSON\n{TEXT}\n```\nThanks",
        json.dumps(json.loads(TEXT), indent=2).replace(" ", "\xa0"),
        TEXT.replace('"', "”"),
        TEXT.replace("SD15 ", "SD15\n"),
    ],
)
def test_from_text_accepts_pasted_formatting(pasted):
    assert storage.from_text(pasted) == TABLE


@pytest.mark.parametrize("marker", ["", "> "])
@pytest.mark.parametrize("width", [64, 72, 76, 78, 80])
@pytest.mark.parametrize("mode", ["columns", "words"])
def test_from_text_accepts_wrapped_and_quoted_lines(mode, width, marker):
    text = (FIXTURES / "schedule_v2.json").read_text().strip()
    if mode == "columns":
        lines = [text[start : start + width] for start in range(0, len(text), width)]
    else:
        lines = textwrap.wrap(text, width, break_long_words=False)
    wrapped = "\r\n".join(marker + line for line in lines)
    assert storage.from_text(wrapped) == storage.from_text(text)


@given(bit_index=st.integers(0, 9 * 64 - 1))
def test_load_rejects_any_flipped_data_bit(tmp_path, bit_index):
    path = storage.save(TABLE, tmp_path, "a")
    content = bytearray(path.read_bytes())
    content[-1 - bit_index // 8] ^= 1 << bit_index % 8
    path.write_bytes(content)
    with pytest.raises(ValueError, match="is damaged"):
        storage.load(path)


def test_flipped_exponent_bit_is_rejected_in_a_file_without_a_checksum(tmp_path):
    content = bytearray((FIXTURES / "schedule_v1.safetensors").read_bytes())
    content[content.index(np.float64(0.015).tobytes()) + 7] ^= 0x20
    (tmp_path / "a").write_bytes(content)
    with pytest.raises(ValueError, match="a weight that no fit can give"):
        storage.load(tmp_path / "a")


INVALID_FIELDS = [
    ({"format": "lora"}, "is not a DCW schedule"),
    ({"version": 4, "new_field": 1}, "version 4, newer"),
    ({"version": "1"}, "no valid format version"),
    ({"kind": "spline"}, "unknown kind"),
    ({"lambdas": [[0.0, 0.0, float("nan")]] * 2}, "lambdas must be a finite"),
    ({"lambdas": [[0.0, 0.0, 1e30]] * 2}, "lambdas must be less than or equal to 10"),
    ({"lambdas": [[0.0, 0.0]] * 2}, "2 rows of 3"),
    ({"lambdas": [0.0, 0.0]}, "lambdas must be a valid tuple"),
    ({"times": [0.1, 0.5, 0.9]}, "decreasing"),
    ({"mu1": [[0.0] * 3] * 2}, "mu2 must be 2 rows of 3"),
    ({"loras": "a"}, "loras must be a valid tuple"),
    ({"gain": "high"}, "gain must be a valid number"),
    ({"wavelet": "none"}, "wavelet 'none'"),
    ({"family": 3}, "family must be a valid string"),
    ({"extra": 3}, "has the field 'extra'"),
]


@pytest.mark.parametrize(("change", "message"), INVALID_FIELDS)
def test_from_text_and_load_reject_invalid_fields(tmp_path, change, message):
    document = {**json.loads(TEXT), **change}
    with pytest.raises(ValueError, match=message):
        storage.from_text(json.dumps(document))
    arrays = {key: np.array(document.pop(key)) for key in ("times", "lambdas")}
    save_file(arrays, tmp_path / "a", {"dcw-schedule": json.dumps(document)})
    with pytest.raises(ValueError, match=message):
        storage.load(tmp_path / "a")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        (TEXT[:-9], "is truncated"),
        ("[" * 100_000, "not JSON"),
        ("[1, 2]", "not a DCW schedule"),
        (" " * 300_000, "at most 262144 characters"),
        (TEXT.replace('"levels":2,', ""), "lacks the field 'levels'"),
        (TEXT.replace("0.9", "1" + "0" * 400), "times must be"),
    ],
    ids=lambda value: value[:24],
)
def test_from_text_rejects_malformed_text(text, message):
    with pytest.raises(ValueError, match=message):
        storage.from_text(text)


def test_load_rejects_truncated_foreign_and_oversized_files(tmp_path):
    path = storage.save(TABLE, tmp_path, "a")
    content = path.read_bytes()
    for length in range(0, len(content), 7):
        path.write_bytes(content[:length])
        with pytest.raises(ValueError, match="truncated"):
            storage.load(path)
    save_file({"weight": np.zeros(4)}, path)
    with pytest.raises(ValueError, match="not a DCW schedule"):
        storage.load(path)
    save_file({"weight": np.zeros(40_000)}, path)
    with pytest.raises(ValueError, match="limit of 256 KiB"):
        storage.load(path)


def test_concurrent_saves_do_not_overwrite_each_other(tmp_path):
    schedules = [Variance(low=i / 100) for i in range(24)]
    with ThreadPoolExecutor(8) as pool:
        paths = list(pool.map(lambda schedule: storage.save(schedule, tmp_path, "a.b"), schedules))
    assert [storage.load(path) for path in paths] == schedules
    assert sorted(tmp_path.iterdir()) == sorted(paths)


def test_failed_save_leaves_no_file(tmp_path, monkeypatch):
    def raise_disk_full(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(Path, "replace", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        storage.save(DEFAULT, tmp_path, "a")
    assert not list(tmp_path.iterdir())
