"""Exported programs as a user gets them: saved, and loaded with stock PyTorch."""

import io
import warnings

import torch
from support import assert_equal, observe

import gradwright as gw


def reloaded(program, decomposed=False):
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.export.save(program, buffer)
        buffer.seek(0)
        program = torch.export.load(buffer)
        return (program.run_decompositions() if decomposed else program).module()


def exported(model, *example, **options):
    return reloaded(gw.export(model, example, **options))


def assert_exports(model, example, *others, order=1, **options):
    """The loaded program equals eager on each tuple of arguments, also after `run_decompositions`."""
    program = gw.export(model, example, order=order, **options)
    for module in (reloaded(program), reloaded(program, decomposed=True)):
        for args in (example, *others):
            assert_equal(observe(module, args, order), observe(model, args, order))
    return program


def assumptions(program):
    from gradwright._ship.files import RECORDS

    record = RECORDS[program]
    return "\n".join([*record["assumptions"], *(text for f in record["functions"] for text in f["assumptions"])])


def is_native(program):
    return "ops.gradwright" in program.graph_module.code
