"""The entries of the op registry, against the schemas of the installed PyTorch."""

import ast
from collections import defaultdict
from pathlib import Path

import pytest

from kerbitat import ops
from kerbitat.ops.registry import SPECS, spec_of
from kerbitat.ops.spec import is_in_place

torch = pytest.importorskip("torch")

NOT_IN_THE_DISPATCHER = {
    "aten::fused",  # The fusion pass makes it.
    "aten::scaled_dot_product_attention_backward",  # A dry run records it, whichever the backend.
}
ONLY_IN_RECENT_RELEASES = {"aten::_foreach_clone", "aten::_foreach_mm", "aten::_foreach_powsum", "aten::_scaled_mm_v2"}
ADDED_BY_DRY_RUNS = {"allowed_backends"}
WITH_THEIR_OUT = ("::chunk_cat", "::_chunk_cat", "::split_with_sizes_copy")  # Its type tells of a cast.
TENSOR_READERS = {"tensor", "tensors", "optional_tensor", "with_tensor", "repacked", "in_format"}
READ_AS_TENSORS_IN_LOOPS = {"key", "value", "saved"}
READ_TO_TELL_THE_OVERLOAD = {"dim"}  # `max` and `min` take a second tensor in its place.


@pytest.fixture(scope="module")
def signatures():
    """By an op's name, the arguments of each overload but for `out=`. A form in place counts as an overload."""
    in_dispatcher = set(torch._C._dispatch_get_all_op_names())  # The other schemas are TorchScript's builtins.
    found = defaultdict(list)
    for schema in torch._C._jit_get_all_schemas():
        if f"{schema.name}.{schema.overload_name}".rstrip(".") in in_dispatcher:
            name = schema.name[:-1] if is_in_place(schema.name) else schema.name
            keeps_out = name.endswith(WITH_THEIR_OUT)
            found[name].append([argument for argument in schema.arguments if keeps_out or not argument.is_out])
    return dict(found)


def names_read_as_tensors():
    """The argument names that any rule hands to one of the TENSOR_READERS."""
    names = set(READ_AS_TENSORS_IN_LOOPS)
    for path in Path(ops.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Call) and ast.unparse(node.func).rpartition(".")[2] in TENSOR_READERS:
                literals = (given.value for given in node.args if isinstance(given, ast.Constant))
                names.update(*(text.split() for text in literals if isinstance(text, str)))
    return names - READ_TO_TELL_THE_OVERLOAD


def is_tensor_at(position, arguments):
    return position < len(arguments) and "Tensor" in str(arguments[position].type)


def test_every_aten_entry_names_a_real_op(signatures):
    entered = {name for name in SPECS if name.startswith("aten::")}
    assert entered - signatures.keys() - ONLY_IN_RECENT_RELEASES == NOT_IN_THE_DISPATCHER


def test_no_entry_names_more_arguments_than_its_op_has(signatures):
    too_long = []
    for name in sorted(SPECS.keys() & signatures.keys()):
        named = [argument for argument in SPECS[name].arguments.split() if argument not in ADDED_BY_DRY_RUNS]
        if len(named) > max(map(len, signatures[name])):
            too_long.append(name)
    assert too_long == []


def test_arguments_that_rules_read_as_tensors_are_tensors(signatures):
    read_as_tensors = names_read_as_tensors()
    assert {"input", "index", "first_list"} <= read_as_tensors

    wrong = []
    for name in sorted(SPECS.keys() & signatures.keys()):
        spec = SPECS[name]
        for argument in sorted((spec.positions.keys() & read_as_tensors) | set(spec.weights.split())):
            if not any(is_tensor_at(spec.positions[argument], overload) for overload in signatures[name]):
                wrong.append(f"{name}: {argument}")
    assert wrong == []


def test_every_foreach_op_has_a_rule(signatures):
    foreach_ops = [name for name in signatures if name.startswith("aten::_foreach_")]
    assert "aten::_foreach_add" in foreach_ops
    assert [name for name in foreach_ops if spec_of(name).parts is None] == []
