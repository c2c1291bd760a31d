"""Small CPU calls that reach most of ATen, drawn from torch's own test databases of functions and of modules.

Importing those databases freezes the `torch.backends` flags for the process, so only `sweep.py` uses this file.
"""

import contextlib
from functools import partial
from itertools import islice

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db
from torch.utils._pytree import tree_leaves


def samples(per_op, dtype, with_gradients):
    """Yield (name, run), where run() gives (output, gradients), can be repeated, and has worked once on plain torch."""
    for op in op_db:
        if not op.supports_dtype(dtype, "cpu"):
            continue
        gradients = with_gradients and op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
        for index, sample in enumerate(_first(per_op, op.sample_inputs_func, op, "cpu", dtype, gradients)):
            forward = partial(op, sample.input, *sample.args, **sample.kwargs)
            if run := _working(forward, (sample.input, sample.args, sample.kwargs)):
                yield f"op/{op.full_name}/{index}", run

    for info in module_db if dtype.is_floating_point else ():
        # In eval mode modules run without gradients, so that they take their fused paths.
        for mode, training in (("train", True), ("eval", False)):
            gradients = training and with_gradients
            for index, sample in enumerate(
                _first(per_op, info.module_inputs_func, info, "cpu", dtype, gradients, training)
            ):
                if run := _module_run(info.module_cls, sample, dtype, training, gradients):
                    yield f"module/{info.name}/{mode}/{index}", run


def _first(count, build, *arguments):
    torch.manual_seed(0)
    found = []
    with contextlib.suppress(Exception):
        found.extend(islice(build(*arguments), count))
    return found


def _module_run(module_class, sample, dtype, training, gradients):
    construct, call = sample.constructor_input, sample.forward_input
    if call is None:
        return None
    try:
        module = module_class(*construct.args, **construct.kwargs).to(dtype).train(training)
    except Exception:
        return None

    def forward():
        with torch.set_grad_enabled(gradients):
            return module(*call.args, **call.kwargs)

    return _working(forward, (call.args, call.kwargs, list(module.parameters())))


def _working(forward, inputs):
    """Forward and backward if both work, else forward alone, else None."""
    for leaves in (_differentiable(inputs), []):
        with contextlib.suppress(Exception):
            _run(forward, leaves)
            return partial(_run, forward, leaves)
    return None


def _run(forward, leaves):
    output = forward()
    roots = _differentiable(output)
    if not (roots and leaves):
        return output, ()
    seeds = [torch.ones_like(root) for root in roots]
    return output, torch.autograd.grad(roots, leaves, seeds, allow_unused=True, retain_graph=True)


def _differentiable(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor) and leaf.requires_grad]
