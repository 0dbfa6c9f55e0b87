"""Every causal language model and encoder-decoder of transformers, shrunk, stock against patched.

Usage: model_sweep.py [family ...]. Fails if any differs, or if too few are switched.
"""

import contextlib
import copy
import multiprocessing
import os
import resource
import sys
import tempfile
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import torch
import transformers
from torch.testing import assert_close
from transformers.models.auto import modeling_auto

import gatherops
from gatherops import _C
from gatherops._ops.attention import functions
from gatherops._patching import attention_speed

LEAST_SWITCHED = 0.6
CAUSAL = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
SEQ2SEQ = modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES
VOCABULARY, TOKENS, MOST_PARAMETERS = 128, 20, 3e7


def sized(size, names):
    return dict.fromkeys(names.split(), size)


SIZES = (
    sized(VOCABULARY, "vocab_size vocab_size_per_layer_input decoder_vocab_size")
    | sized(VOCABULARY, "src_vocab_size tgt_vocab_size ngram_vocab_size_base")
    | sized(64, "hidden_size d_model n_embd embed_dim emb_dim embedding_size input_embedding_size")
    | sized(64, "output_embedding_size word_embed_proj_dim lru_width attention_hidden_size")
    | sized(32, "intermediate_size ffn_dim d_ff n_inner dff encoder_ffn_dim decoder_ffn_dim")
    | sized(32, "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size")
    | sized(32, "dense_intermediate_size intermediate_size_mlp ffn_hidden_size d_inner")
    | sized(32, "expert_ffn_hidden_size moe_shared_expert_intermediate_size block_ff_dim")
    | sized(4, "num_hidden_layers n_layer n_layers num_layers")
    | sized(2, "encoder_layers decoder_layers num_decoder_layers num_encoder_layers depth")
    | sized(4, "num_attention_heads n_head n_heads num_heads attention_heads")
    | sized(4, "encoder_attention_heads decoder_attention_heads swa_num_attention_heads")
    | sized(2, "num_key_value_heads num_global_key_value_heads swa_num_key_value_heads")
    | sized(16, "head_dim global_head_dim d_kv d_head v_head_dim kv_channels swa_head_dim")
    | sized(16, "kv_lora_rank q_lora_rank o_lora_rank index_head_dim")
    | sized(8, "qk_rope_head_dim qk_nope_head_dim rotary_dim hidden_size_per_layer_input")
    | sized(4, "num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num")
    | sized(2, "num_experts_per_tok num_experts_per_token moe_k moe_topk top_k_experts")
    | sized(1, "n_group topk_group first_k_dense_replace n_groups mamba_n_groups o_groups")
    | sized(6, "sliding_window sliding_window_size attention_chunk_size attention_window_size")
    | sized(8, "index_topk mamba_d_state ssm_state_size state_size mamba_chunk_size chunk_size")
    | sized(2, "index_n_heads index_topk_blocks linear_num_key_heads linear_num_value_heads")
    | sized(8, "linear_key_head_dim linear_value_head_dim mamba_n_heads mamba_num_heads")
    | sized(16, "mamba_d_head mamba_head_dim")
    | {"mamba_d_ssm": 128, "index_block_size": 4, "num_kv_shared_layers": 0}
    | {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
)
HYBRID = ["linear_attention", "full_attention"] * 2
# What takes a family down a path of its own, and sizes that must fit each other.
SPECIAL = {
    "gemma4_text": {"num_kv_shared_layers": 2},
    "gemma3n_text": {"num_kv_shared_layers": 2},
    "minimax_m3_vl_text": {"layer_types": ["indexed_attention"] * 4},
    "gemma2": {"attn_logit_softcapping": 1.0},
    "bailing_hybrid": {"num_expert_group": 1, "linear_head_dim": 8, "linear_num_heads": 2},
    "bamba": {"attn_layer_indices": [1, 3]},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dots1": {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_shared_experts": 1},
    "granitemoehybrid": {"layer_types": HYBRID},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"index_num_heads": 2, "index_layers": [1, 3], "mlp_only_intermediate_size": 32},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"head_dim": 8},
    "mamba2": {"num_heads": 8},
    "qwen4_exp_text": {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16}
    | {"indexer_budget": 8, "indexer_compress_ratio": 2},
    "reformer": {"axial_pos_embds": False},
    "xlstm": {"qk_dim_factor": 1.0},
    "xmod": {"default_language": "en_XX"},
    "zamba2": {"attention_hidden_size": 128, "attention_head_dim": 32, "n_mamba_heads": 2}
    | {"mamba_headdim": 64, "hybrid_layer_ids": [1, 3]},
    "zaya": {"num_experts_per_tok": 1},
}


def shrunk(config, grouped):
    """The settings of a small config of the same kind."""
    given = config.to_dict()
    layers = next((given[n] for n in ("num_hidden_layers", "num_layers") if n in given), None)
    settings = {}
    for name, value in given.items():
        if isinstance(inner := vars(config).get(name), transformers.PretrainedConfig):
            settings[name] = shrunk(inner, grouped) | {"model_type": inner.model_type}
        elif isinstance(value, list) and len(value) == layers:
            kinds = list(dict.fromkeys(map(repr, value)))
            one_of_each = [next(x for x in value if repr(x) == kind) for kind in kinds]
            settings[name] = [SIZES[name]] * 4 if name in SIZES else (one_of_each * 4)[:4]
        elif name in SIZES and (value is not None or name in ("pad_token_id", "head_dim")):
            settings[name] = SIZES[name]
    if "num_key_value_heads" in given:
        settings["num_key_value_heads"] = 2 if grouped else 4
    if given.get("qk_rope_head_dim") is not None:
        settings.pop("head_dim", None)
    if given.get("is_decoder") is False and not given.get("is_encoder_decoder"):
        settings["is_decoder"] = True
    return settings | SPECIAL.get(config.model_type, {})


def build(family, class_name, implementation, grouped):
    kind = getattr(transformers, class_name)
    config_class = transformers.CONFIG_MAPPING[family]
    config = config_class(**shrunk(config_class(), grouped))
    if not isinstance(config, kind.config_class):
        config = config.get_text_config()
    with torch.device("meta"):
        outline = kind._from_config(copy.deepcopy(config), attn_implementation=implementation)
    if outline.num_parameters() > MOST_PARAMETERS:
        raise MemoryError("it does not shrink")
    torch.manual_seed(0)
    model = kind._from_config(config, attn_implementation=implementation).float().eval()
    for parameter in model.parameters():  # Large enough for attention to matter.
        parameter += 0.08 * torch.randn_like(parameter)
    return model


def scenarios(model):
    tokens = torch.randint(3, VOCABULARY, (2, TOKENS), generator=torch.Generator().manual_seed(1))
    mask = torch.ones_like(tokens)
    mask[1, :5] = 0
    plain, padded = {"input_ids": tokens}, {"input_ids": tokens * mask, "attention_mask": mask}
    target = {"decoder_input_ids": tokens[:, :9]} if model.config.is_encoder_decoder else {}

    def forward(inputs, **options):
        return lambda m: m(**inputs, **target, **options).logits

    def generate(inputs, **options):
        options |= {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False, "num_beams": 1}
        options |= {"output_logits": True, "return_dict_in_generate": True, "disable_compile": True}
        return lambda m: m.generate(**inputs, **options).logits

    def weights(m):
        output = m(**plain, **target, output_attentions=True)
        return {
            name: [x for x in xs if x is not None] for name, xs in output.items() if "att" in name
        }

    def saved(m):
        with tempfile.TemporaryDirectory() as folder:
            m.save_pretrained(folder)
        return torch.tensor(list(m.config.to_json_string().encode()))

    return {
        "plain": forward(plain),
        "padded": forward(padded),
        "logits_to_keep": forward(plain, logits_to_keep=4),
        "generate": generate(plain),
        "generate padded": generate(padded),
        "static cache": generate(plain, cache_implementation="static"),
        "static cache padded": generate(padded, cache_implementation="static"),
        "attention weights": weights,
        "saved": saved,
    }


@contextlib.contextmanager
def counted_kernel_calls():
    """Without a profiler, which would take calls off the path that users' calls take."""
    calls, kernel = [], _C.attention

    def counted(*arguments):
        calls.append(kernel(*arguments))

    with (
        mock.patch.object(_C, "attention", counted),
        mock.patch.object(functions, "stock_layout_kernel", counted),
    ):
        yield calls


def brief(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:160]}"


def outcome_of(scenario, model):
    torch.manual_seed(0)
    return scenario(model)


def compare(stock, other, refusal=()):
    """How often our attention ran, and what differs. What stock code cannot run is passed over."""
    faults = []
    with counted_kernel_calls() as calls:
        for name, scenario in scenarios(stock).items():
            try:
                expected = outcome_of(scenario, stock)
            except Exception:
                continue
            try:
                actual = outcome_of(scenario, other)
                assert_close(actual, expected, rtol=1e-3, atol=1e-3, equal_nan=True)
            except refusal:
                pass
            except Exception as error:
                faults.append(f"{name}: {brief(error)}")
    return len(calls), faults


def first_that_runs(family, class_name, implementation):
    failures = []
    for grouped in (True, False):
        try:
            model = build(family, class_name, implementation, grouped)
            scenarios(model)["plain"](model)
        except Exception as error:
            failures.append(error)
        else:
            return model
    raise failures[0]


@torch.no_grad()
def judge(family, class_name):
    """The verdict, and its reason. The model is tried with each attention that it has."""
    verdict, reason = "not built", ""
    for implementation in ("sdpa", "eager"):
        try:
            stock = first_that_runs(family, class_name, implementation)
        except Exception as error:
            reason = brief(error) if verdict == "not built" else reason
            continue
        patched = copy.deepcopy(stock)
        with warnings.catch_warnings(record=True) as told, contextlib.redirect_stdout(None):
            warnings.simplefilter("always")
            record = gatherops.patch(patched)
            calls, faults = compare(stock, patched)
        told = sorted({str(w.message) for w in told if "gatherops" in w.filename})
        if faults:
            return "WRONG", f"with {implementation}, {faults[0]}"
        if record.replaced["attention"] and not (calls or told):
            return "WRONG", f"with {implementation}, it ran stock code without a word"
        if verdict == "not built":
            verdict = "switched" if calls else "stock"
            reason = "; ".join([*dict.fromkeys(record.left.values()), *told])
            reason = reason or ("" if calls else "it has no attention layer")
    return verdict, reason


def prepare():
    attention_speed._LEAST_KEYS = 0  # Tiny models would otherwise stay on SDPA.
    torch.set_num_threads(1)
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    resource.setrlimit(resource.RLIMIT_DATA, (8 << 30, 8 << 30))  # Some buffers do not shrink.


def main(chosen):
    os.environ["HF_HUB_OFFLINE"] = "1"
    failed = False
    context = multiprocessing.get_context("spawn")
    for title, models in (("causal language models", CAUSAL), ("encoder-decoders", SEQ2SEQ)):
        models = {family: name for family, name in models.items() if family in chosen or not chosen}
        counts = Counter()
        with ProcessPoolExecutor(mp_context=context, initializer=prepare) as pool:
            verdicts = pool.map(judge, models, models.values())
            for family, (verdict, reason) in zip(models, verdicts, strict=True):
                counts[verdict] += 1
                print(f"{family:28} {verdict:10} {reason}", flush=True)
        print(f"Of {len(models)} {title}: {dict(counts)}\n")
        too_few = models.keys() == CAUSAL.keys() and counts["switched"] < LEAST_SWITCHED * len(
            models
        )
        failed |= counts["WRONG"] > 0 or too_few
    return failed


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
