"""A call that a site has taken, as a step in the expression of a lazy tensor."""

from typing import Any, NamedTuple

from rope_jit._patch import expressions
from rope_jit._patch.expressions import Expression, NotShownError, Slot, call
from rope_jit._patch.recognise.norms import Norm
from rope_jit._patch.recognise.rotations import MOST_AXES, Rotation
from rope_jit._patch.report import Place
from rope_jit._patch.run.replay import Replay

APART = "no one launch gives it"


class Stage(NamedTuple):
    """`inputs` are what the slots of the form stand for. Without any, they stand for themselves."""

    form: Norm | Rotation
    inputs: tuple[Slot | None, ...]
    place: Place

    def options(self) -> dict[str, Any]:
        """Return the options of a rotation that are no tensors."""
        assert type(self.form) is Rotation
        return dict(self.form.options)

    def tables(self) -> dict[str, Expression]:
        """Return the options of a rotation that are tensors."""
        assert type(self.form) is Rotation

        def own(slot: Slot) -> Slot | None:
            return self.inputs[slot.number] if self.inputs else slot

        return {name: expressions.replace_slots(x, own) for name, x in self.form.tables}


def side_by_side(stages: list[Stage]) -> Stage:
    """Return one rotation for those of neighbouring windows, such as those of a grid's axes."""
    form, tables = stages[0].form, [stage.tables() for stage in stages]
    assert type(form) is Rotation
    widths = [stage.options()["rotary_dim"] for stage in stages]
    options = stages[0].options() | {"rotary_dim": sum(widths)}

    def kind(stage: Stage, own: dict[str, Expression], width: int) -> Any:
        found = [(name, Replay()(x)) for name, x in own.items()]
        shapes = [(name, x.dtype, x.shape[:-1], bool(x.shape[-1] == width)) for name, x in found]
        return stage.options() | {"rotary_dim": 0}, shapes

    first, *others = map(kind, stages, tables, widths)
    is_plain = not form.by_head and not tables[0].keys() & {"grid", "matrices"}
    if not is_plain or any(each != first for each in others):
        raise NotShownError(APART)
    if "pairing" not in options and len(stages) <= MOST_AXES:
        options |= {"pairing": "half_by_axis", "split": tuple(each // 2 for each in widths)}
    elif options.get("pairing") != "interleaved":
        raise NotShownError(APART)
    joined = [(name, call("cat", tuple(own[name] for own in tables), -1)) for name in tables[0]]
    return Stage(form._replace(options=(*options.items(),), tables=(*joined,)), (), stages[0].place)
