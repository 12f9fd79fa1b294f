"""Built-in functions and transforms, written in Python that the interpreter can record and stage."""

from typing import Any

import torch


def total(items: Any, start: Any) -> Any:
    for item in items:
        start = start + item
    return start


def numbered(items: Any, start: Any) -> Any:
    for item in items:
        yield start, item
        start = start + 1


def mapped(function: Any, items: Any) -> Any:
    for item in items:
        yield function(item)


def mapped_together(function: Any, rows: Any) -> Any:
    for row in rows:
        yield function(*row)


def filtered(function: Any, items: Any) -> Any:
    for item in items:
        if function(item):
            yield item


def smaller(first: Any, second: Any) -> Any:
    return second if second < first else first


def larger(first: Any, second: Any) -> Any:
    return second if second > first else first


def vjp(func: Any, *primals: Any, has_aux: bool = False) -> Any:
    """`torch.func.vjp`, for tensors. Adding a zero makes each one differentiable, and keeps it in the outer graph."""
    with torch.enable_grad():
        inputs = [primal + primal.new_zeros((), requires_grad=True) for primal in primals]
        result = func(*inputs)
    output = result[0] if has_aux else result

    def pull_back(cotangents: Any) -> Any:
        create_graph = torch.is_grad_enabled()
        return torch.autograd.grad(output, inputs, cotangents, True, create_graph, materialize_grads=True)

    # These are in a graph only if the caller's gradients are on.
    shown = output.clone() if torch.is_tensor(output) else tuple(item.clone() for item in output)
    return (shown, pull_back, result[1].clone()) if has_aux else (shown, pull_back)


def grad(func: Any, argnums: Any, has_aux: bool, /, *args: Any, **kwargs: Any) -> Any:
    """A call of what `torch.func.grad` returns."""
    chosen = [argnums] if isinstance(argnums, int) else list(argnums)

    def partial(*primals: Any) -> Any:
        given = list(args)
        for position in range(len(chosen)):
            given[chosen[position]] = primals[position]
        return func(*given, **kwargs)

    found = vjp(partial, *[args[index] for index in chosen], has_aux=has_aux)
    grads = found[1](torch.ones_like(found[0]))
    grads = grads[0] if isinstance(argnums, int) else grads
    return (grads, found[2]) if has_aux else grads
