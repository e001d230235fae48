"""What is worked out from a GPU's profile and from Inductor's files."""

import pytest

from etreplay.core.recorded import Kernel
from etreplay.trace.et.resources import embedded_kernels, file_name
from etreplay.trace.kineto.read import launch_config
from etreplay.trace.kineto.threads import find_waits

LONG = Kernel("long", 10, 990, 7)


@pytest.mark.parametrize(
    ("launched_at", "start", "before", "waited"),
    [
        (20, 1003, None, True),
        (995, 1003, None, False),  # It had only just been launched.
        (20, 1003, Kernel("own", 20, 981, 9), False),  # Its own stream was busy until then.
        (20, 1500, None, False),  # Something else held it back.
        (20, 900, None, False),  # The two overlap.
        (1, 1003, None, False),  # A stream cannot wait for what is launched later.
    ],
)
def test_a_wait_is_a_late_start_as_another_streams_kernel_ends(launched_at, start, before, waited):
    kernel = Kernel("side", start, 50, 9)
    launches = {LONG: 5, kernel: launched_at} | ({before: 15} if before else {})
    assert find_waits(launches).get(kernel, ()) == ((LONG.key,) if waited else ())


@pytest.mark.parametrize(
    ("kwargs", "expected"),
    [
        ("XBLOCK=8,R0_BLOCK=64", {"XBLOCK": 8, "R0_BLOCK": 64}),
        ("", {}),
        ("X=exit()", None),
        ("X=-1", None),
        (None, None),
    ],
)
def test_a_launch_configuration_is_numbers_or_nothing(kwargs, expected):
    found = launch_config({"num_warps": 4, "num_stages": 1, "kernel_kwargs": kwargs})
    assert found == (None if expected is None else {"num_warps": 4, "num_stages": 1} | expected)


def test_a_kernel_that_its_module_holds_as_code_is_cut_out_with_what_it_names():
    def kernel(name):
        return (
            "import triton.language as tl\n"
            f"@heuristics.template(filename=join(cache_dir(), 'ab', 'c{name}.py'), inductor_meta={{}})\n"
            f"def {name}(x):\n    device = tl.load(x)\n    {name}_helper(device)\n"
            f"def {name}_helper(x):\n    return x\n"
        )

    module = f"from torch import device\n{kernel('first')}{kernel('second')}async_compile.wait(globals())"
    found = embedded_kernels(module.encode())
    assert list(found) == ["first", "second"] and file_name(found["first"]) == "cfirst.py"
    assert found["first"].split() == kernel("first").encode().split()


def test_embedded_kernels_get_the_names_that_inductor_gives_their_files():
    from torch._inductor.codecache import code_hash

    source = "\nimport triton\ndef k(): pass\n"
    module = f"k = async_compile.triton('k', {source!r}, device_str='cuda')\nother = print('a', 'b')"
    assert embedded_kernels(module.encode()) == {"k": source.encode()}
    assert file_name(source.encode()) == f"{code_hash(source.strip())}.py"
    assert embedded_kernels(b"async_compile.triton(") == {}
