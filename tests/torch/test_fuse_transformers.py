"""`fuse` on Transformers models: it changes what they save for backward, but not their results."""

import copy
import io
import runpy
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers
from torch import nn
from torch.testing import assert_close

import nonlin.torch as nlt
from benchmarks.models import count_saved_bytes
from tests.torch.fusion_support import (
    LABELS,
    TOKENS,
    VOCABULARY_SIZE,
    assert_same_step,
    build_fused_copy,
    perturb_vector_parameters,
)

LAYER_SIZES = {"hidden_size": 32, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
LANGUAGE_MODEL_OPTIONS = {
    **LAYER_SIZES,
    "vocab_size": VOCABULARY_SIZE,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "initializer_range": 0.3,
}
FAMILY_OPTIONS = {
    **{name: {} for name in ("llama", "qwen2", "mistral", "phi3", "gpt2", "gpt_neox", "olmo2", "phi", "starcoder2")},
    "qwen3": {"head_dim": 8},
    "gemma": {"head_dim": 8},
    "gemma2": {"head_dim": 8, "final_logit_softcapping": 2.0},
    "granite": {"logits_scaling": 3.0},
    "cohere": {"logit_scale": 0.3},
    "mixtral": {"num_local_experts": 3, "output_router_logits": True, "router_aux_loss_coef": 0.5},
}


def build_language_model(family="llama"):
    config = transformers.AutoConfig.for_model(family, **LANGUAGE_MODEL_OPTIONS, **FAMILY_OPTIONS[family])
    return perturb_vector_parameters(transformers.AutoModelForCausalLM.from_config(config))


def compute_loss(model, **keywords):
    return model(TOKENS, labels=LABELS, **keywords).loss


@pytest.mark.parametrize("family", FAMILY_OPTIONS)
def test_language_model_matches_stock_and_saves_less(family):
    stock = build_language_model(family)
    fused = build_fused_copy(stock)
    assert_same_step(stock, fused, compute_loss)
    assert fused(TOKENS, labels=LABELS).logits is None

    max_saved_fraction = 0.85 if family == "mixtral" else 0.65
    assert count_saved_bytes(fused, compute_loss) < max_saved_fraction * count_saved_bytes(stock, compute_loss)
    assert_close(*(model.eval()(TOKENS, labels=LABELS).logits for model in (fused, stock)), atol=1e-4, rtol=1e-4)


def test_omitted_logits_keep_indices_of_later_outputs():
    stock = build_language_model()
    fused = build_fused_copy(stock)
    expected = stock(TOKENS, labels=LABELS, use_cache=False, output_hidden_states=True)
    actual = fused(TOKENS, labels=LABELS, use_cache=False, output_hidden_states=True)
    assert actual[1] is None
    assert_close(actual[2], expected[2], atol=1e-4, rtol=1e-4)


def test_bert_and_vit_keep_their_logits():
    pixels = torch.randn(2, 3, 32, 32)
    bert = transformers.BertForMaskedLM(transformers.BertConfig(**LAYER_SIZES, vocab_size=VOCABULARY_SIZE))
    vit = transformers.ViTForImageClassification(transformers.ViTConfig(**LAYER_SIZES, image_size=32, patch_size=8))
    for stock, batch in [
        (bert, {"input_ids": TOKENS, "labels": LABELS}),
        (vit, {"pixel_values": pixels, "labels": torch.arange(2)}),
    ]:

        def compute_batch_loss(model, batch=batch):
            return model(**batch).loss

        fused = build_fused_copy(perturb_vector_parameters(stock))
        assert_same_step(stock, fused, compute_batch_loss)
        assert fused(**batch).logits is not None
        assert count_saved_bytes(fused, compute_batch_loss) < 0.9 * count_saved_bytes(stock, compute_batch_loss)


@pytest.mark.parametrize("family", ["qwen3", "gemma2", "gpt2"])
def test_bfloat16_and_autocast_match_stock(family):
    def compute_loss_under_autocast(model):
        with torch.autocast("cpu"):
            return compute_loss(model)

    stock = build_language_model(family)
    for weight in stock.parameters():
        if weight.ndim > 1:
            weight.data *= 0.2  # With large weights, rounding would change the attention pattern.
    assert_same_step(stock, build_fused_copy(stock), compute_loss_under_autocast, tolerance=0.06)
    stock.bfloat16()
    assert_same_step(stock, build_fused_copy(stock), compute_loss, tolerance=0.06)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_with_gradient_accumulation_matches_stock(use_reentrant):
    stock = build_language_model()
    fused = build_fused_copy(stock)
    fused.activation_checkpointing_enable({"use_reentrant": use_reentrant})
    assert_same_step(stock, fused, partial(compute_loss, num_items_in_batch=torch.tensor(99), use_cache=False))


def test_fused_model_supports_copy_save_generate_and_unpatch(tmp_path):
    stock = build_language_model()
    fused = copy.deepcopy(stock)
    parameters = dict(fused.named_parameters())
    fused_names = nlt.fuse(fused)
    assert nlt.fuse(fused) == []
    assert list(fused.state_dict()) == list(stock.state_dict())
    assert all(weight is parameters[name] for name, weight in fused.named_parameters())

    buffer = io.BytesIO()
    torch.save(fused, buffer)
    buffer.seek(0)
    for model_copy in (copy.deepcopy(fused), torch.load(buffer, weights_only=False)):
        assert_same_step(stock, model_copy, compute_loss)
        assert model_copy(TOKENS, labels=LABELS).logits is None
    fused.save_pretrained(tmp_path)
    assert_same_step(stock, transformers.AutoModelForCausalLM.from_pretrained(tmp_path).train(), compute_loss)

    assert_close(*(model.eval().generate(TOKENS[:1, 1:5], max_new_tokens=4) for model in (fused, stock)))
    assert nlt.unpatch(fused) == fused_names
    assert [type(module) for module in fused.modules()] == [type(module) for module in stock.modules()]


@pytest.mark.parametrize("hook_before_fuse", [False, True])
@pytest.mark.parametrize("path", ["lm_head", "model.layers.0.mlp.act_fn", "model.layers.0.mlp.up_proj", "model.norm"])
def test_forward_hook_takes_effect(path, hook_before_fuse):
    stock = build_language_model()
    fused = copy.deepcopy(stock) if hook_before_fuse else build_fused_copy(stock)
    for model in (stock, fused):
        model.get_submodule(path).register_forward_hook(lambda module, inputs, output: output * 0.5 + 0.1)
    nlt.fuse(fused)
    assert_same_step(stock, fused, compute_loss)


@pytest.mark.parametrize("lora_before_fuse", [False, True])
def test_lora_matches_stock(lora_before_fuse):
    import peft

    def add_lora(model):
        torch.manual_seed(1)
        target_modules = ["gate_proj", "down_proj", "q_proj", "lm_head"]
        return peft.get_peft_model(model, peft.LoraConfig(target_modules=target_modules, init_lora_weights=False))

    stock = build_language_model()
    fused = build_fused_copy(add_lora(copy.deepcopy(stock))) if lora_before_fuse else add_lora(build_fused_copy(stock))
    assert_same_step(add_lora(stock), fused, compute_loss)


def test_compiled_model_matches_stock():
    torch.compiler.reset()
    stock = build_language_model("gemma2")
    fused = build_fused_copy(stock)
    fused.compile(backend="aot_eager", fullgraph=True)
    assert_same_step(stock, fused, partial(compute_loss, use_cache=False))


def test_trainer_matches_stock(tmp_path):
    def run_trainer(model):
        arguments = transformers.TrainingArguments(
            tmp_path,
            max_steps=2,
            per_device_train_batch_size=1,
            gradient_accumulation_steps=2,
            optim="sgd",
            learning_rate=0.1,
            use_cpu=True,
            report_to=[],
        )
        dataset = [{"input_ids": tokens, "labels": labels} for tokens, labels in zip(TOKENS, LABELS, strict=True)]
        result = transformers.Trainer(model, arguments, train_dataset=dataset).train()
        return result.training_loss, model.state_dict()

    stock = build_language_model()
    fused = build_fused_copy(stock)
    assert_close(run_trainer(fused), run_trainer(stock), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("module", "attribute", "value"),
    [
        (nn.GELU(), "approximate", "tanh"),
        (nn.RMSNorm(96), "eps", 1.0),
        (nn.LayerNorm(96, bias=False), "bias", nn.Parameter(torch.ones(96))),
    ],
)
def test_attribute_changed_after_fuse_takes_effect(module, attribute, value):
    stock = build_language_model().model.layers[0].mlp
    stock.act_fn = module
    x = torch.randn(5, 32)
    fused = copy.deepcopy(stock)
    assert "act_fn" in nlt.fuse(fused)
    for model in (stock, fused):
        setattr(model.act_fn, attribute, copy.deepcopy(value))
    assert_same_step(stock, fused, lambda model: model(x).square().sum(), tolerance=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-3), (torch.bfloat16, 0.05)], ids=str)
def test_fine_tuning_loss_curve_matches_stock(dtype, tolerance):
    finetune = runpy.run_path(str(Path(__file__).parents[2] / "examples/finetune.py"))["finetune"]
    expected, actual = (torch.tensor(list(finetune(should_fuse, dtype))) for should_fuse in (False, True))
    print(f"largest difference {(actual - expected).abs().max():.2g}, mean loss {expected.mean():.3g}")
    assert len(expected) == 50
    assert_close(actual, expected, rtol=tolerance, atol=0)
