"""Whatever a file holds, loading it gives a clear error or a model that is safe to run."""

import contextlib
import functools
import json
import pickle
import tempfile
from pathlib import Path

import msgspec
import numpy as np
import pytest
import safetensors.numpy
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import ptpe_filter as pf
from ptpe_filter.filters.online import checkpoint_of
from ptpe_filter.io.files import container, schema, sizes
from ptpe_filter.native import structs
from tests.support import model_zoo as zoo

SEEDS = ("recurrent", "sensors", "noise_functions", "noisy_input", "units", "switched")


def fuzz(count):
    return settings(
        max_examples=count, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
    )


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("files") / "model.safetensors"


@functools.cache
def _saved(name, running):
    case = zoo.case(name)
    kf = pf.KalmanFilter(case.model, **dict(running or ()))
    zoo.step(kf, case, 0)
    with tempfile.TemporaryDirectory() as folder:
        pf.save(kf if running else case.model, path := Path(folder, "model"))
        description, tensors = container.read(path)
        return path.read_bytes(), msgspec.json.encode(description), tensors.arrays


def parts(name, **running):
    """A file's description and tensors, to edit."""
    _, text, arrays = _saved(name, tuple(running.items()))
    return json.loads(text), {key: array.copy() for key, array in arrays.items()}


def load(content, path):
    path.write_bytes(content)
    return pf.load(path)


def test_a_file_cut_anywhere_is_refused(path):
    content = _saved("network", ())[0]
    for length in (1, 7, 8, 9, 40, len(content) // 2, len(content) - 1):
        with pytest.raises(ValueError, match=r"model\.safetensors cannot be loaded: it is truncated"):
            load(content[:length], path)


@fuzz(200)
@given(st.data())
def test_an_edited_byte_is_noticed(path, data):
    content = bytearray(_saved("network", ())[0])
    position, change = data.draw(st.integers(0, len(content) - 1)), data.draw(st.integers(1, 255))
    content[position] ^= change
    if not (_saved("network", ())[0][position] == ord(" ") and content[position] in b"\t\r\n"):  # padding is free
        with pytest.raises(ValueError, match="cannot be loaded"):
            load(content, path)


def test_edits_by_other_tools_are_named(path):
    content = _saved("matrices", ())[0]
    for edited in (content[:-1] + bytes([content[-1] ^ 1]), content.replace(b"numpy", b"torch")):
        with pytest.raises(ValueError, match="it was edited or damaged"):
            load(edited, path)


def test_a_newer_file_asks_for_an_upgrade(path):
    newer = {"ptpe_filter": json.dumps({"version": schema.VERSION + 1, "something": "else"})}
    with pytest.raises(ValueError, match=r"newer format, version 3.*upgrade"):
        load(safetensors.numpy.save({"w": np.zeros(2, np.float16)}, newer), path)


def test_other_files_are_named_and_a_pickle_is_never_run(path):
    class Trap:
        def __reduce__(self):
            return Path.touch, (path.with_name("ran"),)

    for content, message in [
        (b"", "it is empty"),
        (b"time,angle\n0,1\n", "not a file from pf.save"),
        (pickle.dumps(Trap()), "pickle"),
        (safetensors.numpy.save({"weight": np.zeros(2)}), "has no model description"),
        (safetensors.numpy.save({}, {"ptpe_filter": '{"a":' * 100_000}), "damaged"),
    ]:
        with pytest.raises(ValueError, match=message):
            load(content, path)
    assert not path.with_name("ran").exists()
    with pytest.raises(ValueError, match="it is not a file"):
        pf.load(path.parent)


def test_a_filter_that_held_covariances_resumes_with_factors(path):
    """As one from a GPU does."""
    description, arrays = parts("recurrent", lag=2, differentiable=True)
    del description["filter"]["differentiable"]
    case, resumed = zoo.case("recurrent"), load(container.encode(description, arrays), path)
    zoo.step(resumed, case, 1)
    assert resumed.engine == "native"
    assert_allclose(resumed.smoothed().cov, pf.smooth(case.model, case.z[:2], case.u[:2]).cov, rtol=1e-9)


def with_ops(ops, arrays=None, output=None):
    """A file with a correct checksum, whose h has these operations after a state of 2 values, and takes u (2,)."""
    description, held = parts("matrices")
    ops = [{"kind": "state", "size": 2}, *ops]
    program = {"given": ["u"], "ops": ops, "output": output or [len(ops) - 1, 0, 1]}
    description["model"]["sensors"][0]["function"] = {"programs": [program], "takes": ["u"], "example_u": [1, 1]}
    return container.encode(description, held | {key: np.asarray(value) for key, value in (arrays or {}).items()})


X = [0, 0, 2]


def op(kind, size=2, inputs=(X,), **rest):
    named = {"kind": kind} if kind in structs.KINDS else {"kind": "unit", "unit": kind}
    return {**named, "size": size, "inputs": inputs, **rest}


@pytest.mark.parametrize(
    ("bad", "arrays", "message"),
    [
        (op("tanh", inputs=[[1, 0, 2]]), {}, "has not run yet"),
        (op("tanh", inputs=[[0, 1, 2]]), {}, "runs past"),
        (op("tanh", inputs=[[0, -1, 2]]), {}, "description is invalid"),
        (op("tanh", 3), {}, "does not fit"),
        (op("tanh", 2**40), {}, "description is invalid"),
        (op("tanh", 2**24), {}, "the limit is"),
        (op("tanh", params=[1]), {}, "to the number of"),
        (op("eval"), {}, "no such unit"),
        (op("state", inputs=[]), {}, "no such operation"),
        (op("dominance"), {}, "only known values"),
        (op("power", params=[1e9]), {}, "parameters"),
        (op("power", params=[2.5]), {}, "parameters"),
        (op("clamp", params=[1, 0, 0]), {}, "parameters"),
        (op("elu", params=["inf"]), {}, "parameters"),
        (op("add", inputs=[X, X], params=[2]), {}, "parameters"),
        (op("known", inputs=[], params=[1]), {}, "does not fit"),
        (op("total", 3), {}, "does not fit"),
        (op("constant", inputs=[], constants=["c"]), {}, "is missing"),
        (op("constant", inputs=[], constants=["c"]), {"c": [1.0]}, "does not fit"),
        (op("gather", constants=["i"]), {"i": [0, 2]}, "index lies outside"),
        (op("gather", constants=["i"]), {"i": [0, -1]}, "index lies outside"),
        (op("gather", constants=["i"]), {"i": [0.0, 1.0]}, "must hold integers"),
        (op("dense", params=[0, 1], constants=["w", "b"]), {"w": np.ones((1, 2, 2)), "b": [[0.0, 0]]}, "parameters"),
        (op("dense", params=[1, 1], constants=["w", "b"]), {"w": np.ones((1, 2, 3)), "b": [[0.0, 0]]}, "does not fit"),
        (op("table", constants=["e", "p"]), {"e": [-8.0, 8], "p": np.ones((1, 11))}, "table cannot have"),
        (op("table", constants=["e", "p"]), {"e": [-8.0, 9, 8], "p": np.ones((2, 12))}, "edges must rise"),
    ],
)
def test_an_invalid_program_with_a_correct_checksum_is_refused(bad, arrays, message, path):
    with pytest.raises(ValueError, match=message):
        load(with_ops([bad], arrays), path)


def test_a_small_file_cannot_ask_for_much_memory(path, monkeypatch):
    monkeypatch.setenv("PTPE_FILTER_MEMORY_GB", "0.1")
    spread = op("dense", 2000, params=[1, 2], constants=["w", "b"])
    again = op("dense", 2_000_000, [[1, 0, 2000]], params=[1, 2000], constants=["w", "b"])
    with pytest.raises(MemoryError, match="a function of 2,002,004 values"):
        load(with_ops([spread, again], {"w": np.ones((1, 1000, 1)), "b": np.ones((1, 1000))}), path)


def test_a_small_file_cannot_ask_for_endless_work(path):
    wide = op("constant", 100_000, [], constants=["c"])
    with pytest.raises(ValueError, match="the program reads over"):
        load(with_ops([wide, *[op("total", 1, [[1, 0, 100_000]])] * 6000], {"c": np.zeros(100_000)}), path)


def places(tree):
    """(container, key) for everything in a JSON tree."""
    for key, item in tree.items() if isinstance(tree, dict) else enumerate(tree) if isinstance(tree, list) else ():
        yield tree, key
        yield from places(item)


def mutate(description, arrays, random):
    if random.random() < 0.25:
        name = random.choice(sorted(arrays))
        array = arrays[name]
        value = random.choice([0, -1, 3, 2**31] + [np.nan, np.inf, 1e30] * (array.dtype.kind == "f"))
        changed = np.where(np.arange(array.size).reshape(array.shape) == random.randrange(array.size + 1), value, array)
        others = [
            array.ravel(),
            array.ravel()[1:],
            array[None],
            np.stack([array] * 2),
            array.T,
            np.ones(array.shape, int),
        ]
        arrays[name] = np.array(random.choice([changed.astype(array.dtype)] * 4 + others), order="C")
        return
    everything = list(places(description))[1:]  # all but the model as a whole
    outside_programs = [(tree, key) for tree, key in everything if isinstance(tree, dict) and "kind" not in tree]
    tree, key = random.choice(random.choice([everything, outside_programs]))
    old, similar = tree[key], [t[k] for t, k in everything if type(t[k]) is type(tree[key])]
    choices = [json.loads(json.dumps(random.choice(similar)))] * 6 + [None, [], {}, "", -1, True]
    if isinstance(old, int | float):
        choices += [old + 1, old - 1, 0, 1, 2 * old, 2**31, 2**64, 0.5, "inf"] * 2
    elif isinstance(old, str):
        choices += random.sample([*arrays, *structs.KINDS, *structs.UNITS], 12)
    elif isinstance(old, list):
        choices += [old[1:], old[::-1], old + old[-1:]] * 3
    tree[key] = random.choice(choices)
    if random.random() < 0.1:
        del tree[key]


@fuzz(250)
@given(
    st.sampled_from(SEEDS),
    st.sampled_from([{}, {}, {"lag": 2, "gate": 0.9}, {"lag": 1, "components": 2}]),
    st.randoms(use_true_random=True),
)
def test_any_edit_with_a_correct_checksum_is_refused_or_runs(path, name, running, random):
    description, arrays = parts(name, **running)
    for _ in range(random.choice([1, 1, 2])):
        mutate(description, arrays, random)
    try:
        loaded = load(container.encode(description, arrays), path)
    except ValueError as error:
        assert str(path) in str(error) or isinstance(error, MemoryError)
        return
    kf = loaded if isinstance(loaded, pf.KalmanFilter) else None
    with contextlib.suppress(ValueError):  # such as a function that now gives NaN
        model = kf.model if kf else loaded
        found, kf = sizes(model), kf or pf.KalmanFilter(model, random.choice(["ptpe", "ukf"]), "native")
        z = {sensor: np.full(size, 0.1) for sensor, size in found.readings.items()}
        kf.predict(np.full(found.u, 0.3) if found.u else None, dt=0.1 if found.takes_dt else None)
        kf.update(z if found.has_named_sensors else z[""], delay=min(1, checkpoint_of(kf).lag))
        assert np.isfinite(kf.x.tolist()).all()


def random_program(random):
    """Valid operations that no capture would give: odd spans, dead ends, groups and repeated indices."""
    ops, arrays, blocks, numbers = [], {}, [2], np.random.default_rng(random.getrandbits(32))

    def span(size=None):
        block = random.choice([i for i, length in enumerate(blocks) if length >= (size or 1)][-3:])
        size = size or random.randint(1, blocks[block])
        return [block, random.randint(0, blocks[block] - size), size]

    def hold(*values):
        names = [f"c{len(arrays) + i}" for i in range(len(values))]
        arrays.update(zip(names, values, strict=True))
        return names

    for _ in range(random.randint(1, 10)):
        a, size = span(), random.randint(1, 19)
        part = random.choice([d for d in range(1, a[2] + 1) if a[2] % d == 0])
        match kind := random.choice(
            ["known", "constant", "gather", "dense", "dense", "total", "add", "product", "unit"]
        ):
            case "known":
                ops.append(op(kind, 1, [], params=[random.randint(0, 1)]))
            case "constant":
                ops.append(op(kind, size, [], constants=hold(numbers.normal(size=size))))
            case "gather":
                b = span()
                ops.append(op(kind, size, [a, b], constants=hold(numbers.integers(a[2] + b[2], size=size))))
            case "dense":
                groups, out = random.choice([1, part]), size if part == 1 else 3
                weights = numbers.normal(size=(groups, out, a[2] // part)) / 3, numbers.normal(size=(groups, out))
                ops.append(op(kind, part * out, [a], params=[groups, part // groups], constants=hold(*weights)))
            case "total":
                ops.append(op(kind, part, [a]))
            case "unit":
                unit, *params = random.choice([["tanh"], ["sin", 1], ["clamp", 0, "inf", 0.1], ["atan"], ["power", 2]])
                ops.append(op(unit, a[2], [a], params=params))
            case _:
                ops.append(op(kind, a[2], [a, span(a[2])], params=[random.choice([1, -1])] * (kind == "add")))
        blocks.append(ops[-1]["size"])
    return ops, arrays, span()


@fuzz(30)
@given(st.randoms(use_true_random=True))
def test_both_engines_agree_on_any_valid_program(path, random):
    ops, arrays, output = random_program(random)
    model, z = load(with_ops(ops, arrays, output), path), np.full((2, output[2]), 0.2)
    native, eager = (pf.filter(model, z, [[0.3, -0.6]], engine=engine) for engine in ("native", "torch"))
    assert_allclose(native.mean, eager.mean, rtol=1e-6, atol=1e-8)
    assert_allclose(native.cov, eager.cov, rtol=1e-6, atol=1e-8)
