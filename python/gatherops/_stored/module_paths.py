"""Where the modules that older pickles name have gone. A moved module needs a line here."""

import importlib
import sys
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

import torch

from gatherops._ops.sparse.kernel_map import KernelMap, _Side
from gatherops.sparse import SparseTensor

MOVED = {
    "_attention": "_ops.attention.functions",
    "_attention_ops": "_ops.attention.ops",
    "_deform_attn": "_ops.deform_attn.plain",
    "_deform_attn_formula": "_ops.deform_attn.formula",
    "_fused_deform_attn": "_ops.deform_attn.fused",
    "_integrations": "_patching",
    "_integrations.attention_functions": "_patching.attention_functions",
    "_integrations.attention_training": "_patching.attention_training",
    "_integrations.fallback": "_patching.fallback",
    "_integrations.reading": "_patching.reading",
    "_integrations.rewire": "_patching.rewire",
    "_integrations.transformers_attention": "_patching.transformers_attention",
    "_integrations.transformers_batching": "_patching.transformers_batching",
    "_integrations.transformers_configs": "_stored.transformers_configs",
    "_integrations.transformers_deform_attn": "_patching.transformers_deform_attn",
    "_integrations.transformers_fused_deform": "_patching.transformers_fused_deform",
    "_integrations.transformers_layers": "_patching.transformers_layers",
    "_integrations.transformers_rope": "_patching.transformers_rope",
    "_integrations.upstream_deform_attn": "_patching.upstream_deform_attn",
    "_kv_cache": "_stored.kv_cache",
    "_patch": "_patching.patch",
    "_rope": "_ops.rope.rotation",
    "_rope_table": "_ops.rope.table",
    "compat._arrays": "compat._shared.arrays",
    "compat._keyed_layers": "compat._shared.keyed_layers",
    "compat._keyed_tensor": "compat._shared.keyed_tensor",
    "compat._mmcv_ext": "compat._mmcv.extension",
    "compat._ms_deform_attn": "compat._mmcv.ms_deform_attn",
    "compat._mx_driving_c": "compat._mx_driving.extension",
    "compat._sample_norm": "compat._shared.sample_norm",
    "compat._strided_sites": "compat._shared.strided_sites",
    "sparse._containers": "_torch.containers",
    "sparse._conv": "_ops.sparse.conv",
    "sparse._gather": "_ops.sparse.gather",
    "sparse._kernel_map": "_ops.sparse.kernel_map",
    "sparse._lookup": "_ops.sparse.lookup",
    "sparse._pool": "_ops.sparse.pool",
    "sparse._reduce": "_stored.reductions",
    "sparse._voxelize": "_ops.voxelize",
}


class _MovedModules(MetaPathFinder, Loader):
    """Serves each old path as a module with the members of the new one."""

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        package, _, old = fullname.partition(".")
        if package == "gatherops" and old in MOVED:
            return ModuleSpec(fullname, self, is_package=True)
        return None

    def exec_module(self, module: ModuleType) -> None:
        new = importlib.import_module(f"gatherops.{MOVED[module.__name__.partition('.')[2]]}")
        vars(module).update({name: x for name, x in vars(new).items() if name not in vars(module)})


def register() -> None:
    """Make the old paths importable."""
    sys.meta_path.append(_MovedModules())
    if torch.__version__ >= "2.6":  # From there on, `torch.load` opens only what is listed.
        torch.serialization.add_safe_globals(
            [
                (SparseTensor, "gatherops.sparse._tensor.SparseTensor"),
                (KernelMap, "gatherops.sparse._kernel_map.KernelMap"),
                (_Side, "gatherops.sparse._kernel_map._Side"),
            ]
        )
