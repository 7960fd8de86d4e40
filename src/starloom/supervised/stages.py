"""Cutting one traced training pass into stages that are compiled and run one after another.

What a stage has made can be sent while the next runs. And since no compiler sees two stages at once, a
stage can compute activations again without having that optimised away (Chen et al., "Training Deep Nets
with Sublinear Memory Cost").
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from graphlib import TopologicalSorter
from typing import Any, NamedTuple

import tensorflow as tf

from starloom.training.tensors import Tensor, call_flat, compiled

#: These cost nothing to run again. Handing on what they give would copy it.
_FREE = ("Const", "ReadVariableOp")


class Traced(NamedTuple):
    #: What each stage must give.
    results: list[Tensor]
    #: Whatever this depends on is the forward pass.
    loss: Tensor
    #: The weights of each stretch of layers, from the first. Only activations between stretches are kept.
    stretches: list[list[Tensor]] | None


class _Stage(NamedTuple):
    ops: list[Any]
    #: Names of tensors.
    takes: list[str]
    gives: list[str]


class Stages:
    def __init__(self, trace: Callable[..., Traced], signature: Sequence[Any], *, xla: bool) -> None:
        """`trace` takes tensors, and must change no variable."""
        traces: list[Traced] = []

        def record(*arguments: Tensor) -> list[Tensor]:
            traces.append(trace(*arguments))
            return traces[-1].results

        graph = compiled(record, *signature, xla=xla).graph
        self._arguments = [tensor.name for tensor in graph.inputs[: len(signature)]]
        self._results = [tensor.name for tensor in traces[-1].results]
        self._stages = _cut(graph, traces[-1], set(self._arguments))
        passed = (graph.get_tensor_by_name(name) for stage in self._stages for name in stage.gives)
        if xla and any(tensor.dtype == tf.variant for tensor in passed):
            # A loop's saved steps cannot leave XLA.
            self._stages = [_Stage(graph.get_operations(), self._arguments, self._results)]
        library = graph.as_graph_def().library
        self._functions = [_compile(graph, library, stage, xla) for stage in self._stages]

    def run(self, arguments: Sequence[Tensor]) -> Iterator[Tensor]:
        """Each result in turn, as soon as it is there."""
        held, results = dict(zip(self._arguments, arguments, strict=True)), list(self._results)
        for number, (stage, function) in enumerate(zip(self._stages, self._functions, strict=True)):
            held.update(
                zip(stage.gives, call_flat(function, [held[name] for name in stage.takes]), strict=True)
            )
            while results and results[0] in held:
                yield held[results.pop(0)]
            needed = {*results, *(name for later in self._stages[number + 1 :] for name in later.takes)}
            held = {name: tensor for name, tensor in held.items() if name in needed}


def _cut(graph: Any, traced: Traced, arguments: set[str]) -> list[_Stage]:
    forward = _ancestors([traced.loss.op], set())
    again = _recomputed(forward, traced.stretches) if traced.stretches else set()
    # Such as asserts, which no result depends on.
    effects = [op for op in graph.control_outputs if op.type not in _FREE]
    at_hand, cut = set(arguments), []
    for result in traced.results:
        ops = _ancestors([result.op, *effects], at_hand)
        takes = {tensor.name for op in ops for tensor in op.inputs if tensor.name in at_hand}
        cut.append((ops, takes, result.name))
        effects = []
        at_hand |= {t.name for op in ops if not _is_free(op) for t in op.outputs if t.name not in again}
    stages: list[_Stage] = []
    for number, (ops, takes, result) in enumerate(cut):
        wanted = {result}.union(*(later for _, later, _ in cut[number + 1 :])) - takes
        made = {tensor.name for op in ops for tensor in op.outputs} - {n for s in stages for n in s.gives}
        in_order = [op for op in graph.get_operations() if op in ops]
        stages.append(_Stage(in_order, sorted(takes), sorted(wanted & made | {result})))
    return stages


def _is_free(op: Any) -> bool:
    return op.type in (*_FREE, "Placeholder") or (op.type == "Identity" and _is_free(op.inputs[0].op))


def _ancestors(ops: Iterable[Any], at_hand: set[str]) -> set[Any]:
    """These ops, and those that they need besides the tensors at hand."""
    found, waiting = set(), list(ops)
    while waiting:
        if (op := waiting.pop()) not in found:
            found.add(op)
            waiting += (tensor.op for tensor in op.inputs if tensor.name not in at_hand)
    return found


def _recomputed(forward: set[Any], stretches: list[list[Tensor]]) -> set[str]:
    """An op belongs to the last stretch that it depends on. What only its own stretch reads is dropped."""
    level = {weight.op: number for number, weights in enumerate(stretches) for weight in weights}
    ops = list(TopologicalSorter({op: [tensor.op for tensor in op.inputs] for op in forward}).static_order())
    for op in ops:
        level[op] = max([level.get(op, -1), *(level[tensor.op] for tensor in op.inputs)])
    kept = {tensor.name for op in ops for tensor in op.inputs if 0 <= level[tensor.op] < level[op]}
    # Stateful ops, such as tf.random's, would draw again.
    return {tensor.name for op in ops if not op._is_stateful for tensor in op.outputs} - kept


def _compile(graph: Any, library: Any, stage: _Stage, xla: bool) -> Any:
    taken = [graph.get_tensor_by_name(name) for name in stage.takes]
    fed = {name: f"fed_{number}" for number, name in enumerate(stage.takes)}
    definition = tf.compat.v1.GraphDef(library=library, versions=graph.graph_def_versions)
    for tensor in taken:
        definition.node.add(name=fed[tensor.name], op="Placeholder").attr[
            "dtype"
        ].type = tensor.dtype.as_datatype_enum
    ops = set(stage.ops)
    for op in stage.ops:
        node = definition.node.add()
        node.CopyFrom(op.node_def)
        node.input[:] = [fed.get(tensor.name, tensor.name) for tensor in op.inputs]
        node.attr.pop("_class", None)
    captured = {inside.name: outside for outside, inside in graph.captures if inside.op in ops}

    def run(*arguments: Tensor) -> list[Tensor]:
        given = {name: tf.compat.v1.get_default_graph().capture(each) for name, each in captured.items()}
        given |= zip(fed.values(), arguments, strict=True)
        return list(tf.graph_util.import_graph_def(definition, given, stage.gives, name=""))

    return compiled(run, *(tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in taken), xla=xla)
