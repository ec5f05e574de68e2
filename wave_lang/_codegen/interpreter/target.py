"""The interpreter as a target. It has no code, and runs each call's tile graph."""

from __future__ import annotations

import torch

from wave_lang._codegen.interpreter.grid import interpret
from wave_lang._codegen.launch import Call, Runner, Signature
from wave_lang._codegen.target import Target


class _Interpreter(Runner):
    def launch(self, call: Call) -> bool:
        assert call.graph is not None
        with torch.no_grad():
            interpret(call.graph(call.sizes), call.arguments, call.sizes, in_place=True)
        return True


class InterpreterTarget(Target):
    name = "interpreter"

    def runner(self, signature: Signature, launcher: object) -> Runner:
        return _Interpreter(signature)
