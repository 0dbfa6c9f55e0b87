"""A private name that torch has lost stops only the calls that need it, with a clear error."""

import pytest

import gatherops
from gatherops._torch import versions
from helpers import run_python
from private_names import private_names
from tiny_language_models import build


def test_a_missing_name_raises_when_it_is_needed():
    run_python(
        code="""
        import pytest, torch, torch._dynamo, torch._subclasses.functional_tensor as functional

        owners = {
            "_SingleLevelFunction": torch.autograd.function,
            "FunctionalTensorMode": functional,
            "register_pytree_node": torch.utils._pytree,
            "_is_amx_tile_supported": torch.cpu,
            "_check": torch,
        }
        hidden = {name: vars(owner).pop(name) for name, owner in owners.items()}
        import gatherops
        for name, owner in owners.items():  # torch itself still needs them.
            setattr(owner, name, hidden[name])

        q, positions, table = torch.randn(3, 1, 8), torch.arange(3), gatherops.rope_table(3, 8)
        turn = lambda: gatherops.rope_(q, None, positions, table)
        turn()
        with pytest.raises(RuntimeError, match="FunctionalTensorMode, which torch .* lacks"):
            torch.compile(turn, backend="eager", fullgraph=True)()
        with pytest.raises(RuntimeError, match="_SingleLevelFunction, which torch .* lacks"):
            gatherops.rope(q.requires_grad_(), None, positions, table)
        with pytest.raises(RuntimeError, match="register_pytree_node, which torch .* lacks"):
            gatherops.sparse.SparseTensor(q[:, 0], positions.expand(2, 3).T, (3,))
        """
    )


@pytest.mark.parametrize(
    ("source", "is_private"),
    [
        ("import torch; torch._C.anything()", True),
        ("from torch.utils._pytree import tree_map", True),
        ("from torch.autograd import forward_ad as ad; ad._current_level", True),
        ("import torch; torch.__version__; layer._modules", False),
    ],
)
def test_the_linter_finds_private_names(source, is_private):
    assert bool(list(private_names(source))) == is_private


def test_patch_says_when_a_version_is_untested(monkeypatch):
    monkeypatch.setitem(versions.TESTED, "transformers", ("4.0", "4.1"))
    with pytest.warns(UserWarning, match=r"tested with transformers 4\.0 to 4\.1"):
        gatherops.patch(build("llama"))
