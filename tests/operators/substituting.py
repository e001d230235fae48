"""Call a substitute as the replayer does, and check what holds for all of them."""

from types import SimpleNamespace

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_leaves, tree_map_only

import etreplay.operators.substitutes  # noqa: F401
from etreplay.operators.rules import Call, substitutes_for

# Before 2.13, torch's fake kernels give what these save for backward another dtype than the real ones do.
FAKED_WITH_WRONG_DTYPES = (
    "_fused_dropout",
    "miopen_batch_norm",
    "_scaled_dot_product_flash_attention_for_cpu",
)


def overload(name):
    packet, _, which = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet), which or "default")


def bind(name, args, kwargs):
    """Every argument by name, defaults filled in."""
    schema = overload(name)._schema.arguments
    given = dict(zip((argument.name for argument in schema), args, strict=False)) | kwargs
    return {a.name: given.get(a.name, a.default_value) for a in schema}


def recorded(value):
    def describe(tensor):
        dtype = str(tensor.dtype).removeprefix("torch.")
        ref = SimpleNamespace(device=tensor.device.type)
        return SimpleNamespace(shape=tuple(tensor.shape), dtype=dtype, strides=tensor.stride(), ref=ref)

    return tree_map_only(torch.Tensor, describe, value)


def rule_for(name, on):
    packet, _, which = name.partition(".")
    rules = substitutes_for(f"aten::{packet}", which, which.endswith("out"))
    return next(rule for rule in rules if rule.on in (on, None))


def applies(name, on, args, outputs):
    return rule_for(name, on).when(Call(name, recorded(bind(name, args, {})), recorded(outputs)))


def prepared(name, on, args, kwargs):
    values, schema = bind(name, args, kwargs), overload(name)._schema.arguments
    positional = [values[a.name] for a in schema if not a.kwarg_only]
    return rule_for(name, on).function, positional, {a.name: values[a.name] for a in schema if a.kwarg_only}


def layout(tensor):
    strides = [stride for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]
    return tuple(tensor.shape), tensor.dtype, strides if tensor.numel() else []


def tensors(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def on_fake(function, args, kwargs, device):
    def fake(tensor):
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)

    with FakeTensorMode(), torch.no_grad():
        args, kwargs = tree_map_only(torch.Tensor, fake, (args, kwargs))
        return function(*args, **kwargs)


def run(name, *args, on="cpu", like_real=(), fake=True, **kwargs):
    """The substitute's result. The outputs numbered in `like_real` must be laid out as the real op's."""
    function, positional, keywords = prepared(name, on, args, kwargs)
    with torch.no_grad():
        result = function(*positional, **keywords)
    returns = len(overload(name)._schema.returns)
    if returns > 1:
        assert len(result) == returns
    else:
        assert not isinstance(result, tuple)
    with_dtype = torch.__version__ >= "2.13" or name not in FAKED_WITH_WRONG_DTYPES
    of = layout if with_dtype else lambda tensor: layout(tensor)[::2]
    if fake:
        faked = on_fake(function, positional, keywords, "cpu")
        assert [of(t)[:-1] for t in tensors(faked)] == [of(t)[:-1] for t in tensors(result)]
    if like_real:
        real = on_fake(overload(name), args, kwargs, "cuda" if on == "cpu" else "cpu")
        ours, real = (result, real) if returns > 1 else ([result], [real])
        assert [of(ours[i]) for i in like_real] == [of(real[i]) for i in like_real]
    return result


def differentiate(function, inputs):
    """The outputs, random gradients for them, and the inputs' gradients, all by autograd."""
    leaves = [tensor.detach().clone().requires_grad_() for tensor in inputs]
    outputs = tensors(function(*leaves))
    incoming = [torch.randn_like(output) for output in outputs]
    return [o.detach() for o in outputs], incoming, list(torch.autograd.grad(outputs, leaves, incoming))


def close(actual, expected, tolerance=1e-4):
    actual, expected = tensors(actual), tensors(expected)
    assert actual
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance, check_dtype=False)
