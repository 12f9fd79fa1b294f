"""The names, signatures and flags that programs rely on. These may grow, and never change or go."""

import dataclasses
import inspect
import re

import pytest

import gradwright as gw
from gradwright._cli import main

SIGNATURES = {
    "Finding": "(kind, code, severity, message, cause=None, related=(), help='', step=None, rank=None)",
    "GradwrightError": "(*findings)",
    "Late": "()",
    "Mismatch": "(*findings)",
    "Op": "(function, backend='auto')",
    "Report": "(findings=(), *, subject='')",
    "Shipment": "(path, method, functions, assumptions, verified, signature='', notes=())",
    "Unsupported": "(*findings)",
    "check": "(function, args, *, surrogate=False, order=1, ignore=())",
    "compile": "(function=None, *, backend='auto')",
    "export": "(model, inputs, *, kwargs=None, dynamic_shapes=None, backend='auto', order=1, vjp=False, state=(), "
    "replace=None)",
    "load": "(path, device=None)",
    "op": "(target=None, /, *, name=None, domain='gradwright')",
    "save": "(loaded, path)",
    "script": "(model, inputs, *, kwargs=None, backend='auto', order=1, replace=None)",
    "ship": "(model, inputs, path, *, kwargs=None, backend='auto', order=1, vjp=False, state=(), "
    "dynamic_shapes=None, replace=None, inline=False)",
    "watch": "(*, deep=False, check=False, ignore=())",
}
MEMBERS = {
    "Late": ["get", "set"],
    "Op": ["apply", "backend", "source"],
    "Report": ["ok", "raise_if_failed", "to_html", "to_json"],
}
FLAGS = {
    "ship": ["--backend", "--inline", "--order", "--state", "--vjp"],
    "check": ["--html", "--ignore", "--json", "--order", "--surrogate", "--surrogate-for"],
    "doctor": ["--check", "--deep", "--deep-from", "--html", "--ignore", "--json", "--stop"],
    "inspect": [],
    "explain": [],
    "cache": ["--clear"],
}


def bare(signature):
    parameters = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    return str(inspect.Signature(parameters))


def test_names_and_signatures():
    assert {name: bare(inspect.signature(getattr(gw, name))) for name in gw.__all__} == SIGNATURES
    assert {name: [key for key in dir(getattr(gw, name)) if key[0] != "_"] for name in MEMBERS} == MEMBERS
    assert issubclass(gw.Unsupported, gw.GradwrightError) and issubclass(gw.Mismatch, gw.GradwrightError)


def test_the_parts_of_a_shipment():
    from gradwright._ship.shipment import ShippedFunction, Verification

    assert [field.name for field in dataclasses.fields(ShippedFunction)] == ["name", "backend", "assumptions"]
    verified = [field.name for field in dataclasses.fields(Verification)]
    assert verified == ["order", "devices", "torch", "matched", "guarded"]


@pytest.mark.parametrize("command", FLAGS)
def test_commands_and_flags(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    assert sorted(set(re.findall(r"--[a-z-]+", capsys.readouterr().out)) - {"--help"}) == FLAGS[command]
