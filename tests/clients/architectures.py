"""Builds any of transformers' architectures at a small size, and runs it in the ways that shape its mask."""

import copy
import inspect
import itertools
from functools import partial

import torch
import torch.nn.functional as F
import transformers
from transformers.models.auto import modeling_auto

KINDS = {
    "causal": (modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, transformers.AutoModelForCausalLM),
    "seq2seq": (modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES, transformers.AutoModelForSeq2SeqLM),
}
_GENERATING = {family for families, _ in KINDS.values() for family in families}
KINDS["other"] = ([x for x in modeling_auto.MODEL_MAPPING_NAMES if x not in _GENERATING], transformers.AutoModel)
LENGTH, VOCABULARY, MOST_PARAMETERS = 20, 128, 30_000_000

# Each size, under the names that configurations give it. The window and the chunk are shorter than the input.
SIZES = {
    128: "vocab_size src_vocab_size tgt_vocab_size decoder_vocab_size vocab_size_per_layer_input "
    "unpadded_vocab_size max_position_embeddings n_positions attention_hidden_size mamba_d_ssm",
    64: "hidden_size d_model n_embd n_embed emb_dim embed_dim embedding_size embedding_dim dim word_embed_proj_dim "
    "intermediate_size ffn_dim d_ff n_inner d_inner dff encoder_ffn_dim decoder_ffn_dim ffn_hidden_size lru_width "
    "intermediate_size_mlp dense_intermediate_size cross_attention_hidden_size",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size "
    "moe_shared_expert_intermediate_size kv_lora_rank q_lora_rank o_lora_rank",
    16: "head_dim d_kv d_head dim_head kv_channels v_head_dim qk_head_dim global_head_dim swa_head_dim index_head_dim "
    "attention_head_dim linear_key_head_dim linear_value_head_dim linear_head_dim mamba_d_head mamba_head_dim "
    "mamba_d_state ssm_state_size state_size hidden_size_per_layer_input mamba_chunk_size chunk_size",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim sliding_window attention_chunk_size attention_window_size "
    "window_size mamba_n_heads mamba_num_heads",
    4: "num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads attention_heads "
    "num_encoder_attention_heads num_decoder_attention_heads num_key_value_heads num_experts num_local_experts "
    "n_routed_experts moe_num_experts linear_num_key_heads linear_num_value_heads linear_num_heads index_n_heads "
    "num_hidden_layers n_layer n_layers num_layers",
    2: "encoder_layers decoder_layers num_encoder_layers num_decoder_layers num_experts_per_tok moe_topk moe_k "
    "num_experts_per_token",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace bos_token_id decoder_start_token_id",
    0: "pad_token_id num_kv_shared_layers num_nextn_predict_layers",
}
SIZE_OF = {name: size for size, names in SIZES.items() for name in names.split()}


def _small_settings(config, decoder, keep_depth, fill_gaps):
    settings, defaults = {}, config.to_dict()
    depth_name = config.attribute_map.get("num_hidden_layers", "num_hidden_layers")
    depth = defaults.get(depth_name)
    for name, value in defaults.items():
        if isinstance(part := vars(config).get(name), transformers.PretrainedConfig):
            own = {key: value[key] for key in value if key != "per_layer_config"}
            settings[name] = own | _small_settings(part, decoder, keep_depth, fill_gaps)
        elif name in SIZE_OF and (type(value) is int or (value is None and (fill_gaps or name.endswith("_token_id")))):
            settings[name] = value if keep_depth and name == depth_name else SIZE_OF[name]
        elif isinstance(value, list) and len(value) == depth and not keep_depth:
            settings[name] = value[:2] + value[-2:]  # One entry for each layer. The last layers often differ.
        elif name == "is_decoder" and decoder and not config.is_encoder_decoder:
            settings[name] = True
    if "head_dim" in settings and "qk_rope_head_dim" in settings:
        settings["head_dim"] = settings["qk_rope_head_dim"]
    return settings


def small_configs(family):
    """Ways to make one. Some architectures need sizes that they leave open, or place their layers by number."""
    kind = transformers.CONFIG_MAPPING[family]
    choices = itertools.product([family in _GENERATING], (False, True), (False, True))
    return [lambda choice=choice: kind(**_small_settings(kind(), *choice)) for choice in choices]


def build(kind, config, attention):
    """The same weights whatever the attention. They are large enough for attention to be far from uniform."""
    auto = KINDS[kind][1]
    with torch.device("meta"):
        parameters = auto.from_config(copy.deepcopy(config), attn_implementation="eager").num_parameters()
    if parameters > MOST_PARAMETERS:
        raise ValueError(f"it still has {parameters} parameters")
    torch.manual_seed(0)
    model = auto.from_config(copy.deepcopy(config), attn_implementation=attention, dtype=torch.float32)
    for weight in model.parameters():
        if weight.dim() > 1:
            torch.nn.init.normal_(weight, std=weight[0].numel() ** -0.5 if weight.dim() == 2 else 0.1)
    return model.eval()


def _inputs(padding):
    tokens = torch.randint(3, VOCABULARY, (2, LENGTH), generator=torch.Generator().manual_seed(1))
    mask = (torch.arange(LENGTH) < torch.tensor([[LENGTH], [13 if padding else LENGTH]])).long()
    mask = mask.flip(1) if padding == "left" else mask
    return {"input_ids": tokens * mask, "attention_mask": mask}


def _seeing(mask):
    """The tokens from the first live one on. Eager attention and SDPA disagree on those that see no key."""
    return mask.cumsum(1) > 0


def _logits(model, padding):
    inputs = _inputs(padding)
    live = _seeing(inputs["attention_mask"])
    if model.config.is_encoder_decoder:
        inputs |= {f"decoder_{name}": value for name, value in inputs.items()}
    if padding is None:
        inputs = {name: value for name, value in inputs.items() if "mask" not in name}
    return model(**inputs, use_cache=padding == "left").logits[live]


def _generated_logits(model, padding, cache):
    forced = {"prefix_allowed_tokens_fn": lambda row, tokens: [5 + len(tokens) % 7]}  # So that a tie cannot matter.
    settings = {"max_new_tokens": 4, "do_sample": False, "num_beams": 1, "cache_implementation": cache}
    result = model.generate(**_inputs(padding), **settings, **forced, output_logits=True, return_dict_in_generate=True)
    return torch.stack(result.logits)


SCENARIOS = {
    "unpadded": lambda model: _logits(model, None),
    "left": lambda model: _logits(model, "left"),
    "right": lambda model: _logits(model, "right"),
    "dynamic_left": lambda model: _generated_logits(model, "left", None),
    "static": lambda model: _generated_logits(model, None, "static"),
    "static_left": lambda model: _generated_logits(model, "left", "static"),
}


def _setting(config, name, default):
    parts = [*(getattr(config, f"{kind}_config", None) for kind in ("vision", "audio", "encoder")), config]
    return next(filter(None, (getattr(part, name, None) for part in parts)), default)


def _media_shapes(config):
    """The shapes that a model's picture or sound may have."""
    side, mels = _setting(config, "image_size", 64), _setting(config, "num_mel_bins", 80)
    image = _setting(config, "num_channels", 3), *((side, side) if isinstance(side, int) else side)
    return {
        "pixel_values": [(2, *image), (2, _setting(config, "num_frames", 2), *image)],
        "input_values": [(2, 8000), (2, 1, 32000)],
        "input_features": [(2, 200, mels), (2, mels, 2 * _setting(config, "max_source_positions", 100))],
    }


def _states(model, media, padded):
    takes = inspect.signature(model.forward).parameters
    torch.manual_seed(1)
    inputs, text = {name: torch.randn(shape) for name, shape in media.items()}, _inputs("right" if padded else None)
    if "input_ids" in takes:
        inputs |= text if padded else {"input_ids": text["input_ids"]}
    elif padded and "pixel_values" not in media:
        frames = max(next(iter(media.values()))[1:])
        inputs["attention_mask"] = (torch.arange(frames) < torch.tensor([[frames], [frames * 2 // 3]])).long()
    if "decoder_input_ids" in takes:
        inputs["decoder_input_ids"] = text["input_ids"]
    results = [x.flatten() for x in model(**inputs).values() if torch.is_tensor(x) and x.is_floating_point()]
    return torch.cat([F.normalize(x.nan_to_num(0, 0, 0), dim=0) for x in results])


def scenario_choices(kind, model):
    """Tables of scenarios, of which one may suit this model. Each begins with "unpadded"."""
    if kind != "other":
        return [SCENARIOS]
    takes = inspect.signature(model.forward).parameters
    media = [{name: shape} for name, shapes in _media_shapes(model.config).items() if name in takes for shape in shapes]
    return [
        {name: partial(_states, media=choice, padded=name == "right") for name in ("unpadded", "right")}
        for choice in [*media, {}]
    ]
