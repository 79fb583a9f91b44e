"""Miniature adapters, masked models and chat tokenizers, and their reference scores from plain transformers."""

import copy
import functools
from difflib import SequenceMatcher

import numpy as np
import torch
import transformers
from peft import LoraConfig, PeftModel, get_peft_model
from tokenizers import processors

from tests.support.models import build_tiny_model, build_tiny_tokenizer

BERT = "google-bert/bert-base-uncased"
CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

CHAT_TEMPLATE = (
    "<end>{% for turn in messages %}[{{ turn.role }}]\n{{ turn.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]\n{% endif %}"
)


def build_chat_tokenizer(template=CHAT_TEMPLATE):
    """Return a tokenizer that adds a start token of its own, as Llama's does."""
    tokenizer = copy.deepcopy(build_tiny_tokenizer())
    tokenizer.bos_token = "<end>"
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("<end> $A", None, [("<end>", 0)])
    tokenizer.chat_template = template
    return tokenizer


@functools.cache
def build_masked_tokenizer():
    tokenizer = copy.deepcopy(build_tiny_tokenizer())
    tokenizer.add_special_tokens({"mask_token": "<mask>", "cls_token": "<cls>", "sep_token": "<sep>"})
    special_tokens = [("<cls>", tokenizer.cls_token_id), ("<sep>", tokenizer.sep_token_id)]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("<cls> $A <sep>", None, special_tokens)
    return tokenizer


def build_masked_model(seed=0, kind="bert", **changes):
    return build_tiny_model(seed, kind, transformers.AutoModelForMaskedLM, **changes)


def save_with_tokenizer(model, tokenizer, directory):
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return directory


def build_adapter(model, config=None, seed=0, scale=0.05):
    """Return `model` with an adapter whose trainable parameters have all moved, as after training."""
    torch.manual_seed(seed)
    peft_model = get_peft_model(model, copy.deepcopy(config) or LoraConfig(r=4, target_modules="all-linear"))
    with torch.no_grad():
        for parameter in peft_model.parameters():
            if parameter.requires_grad:
                parameter += scale * torch.randn_like(parameter)
    return peft_model.eval()


def save_adapter(base, directory, config=None, seed=0, auto=transformers.AutoModelForCausalLM, **options):
    build_adapter(auto.from_pretrained(base, dtype=torch.float32), config, seed, **options).save_pretrained(directory)
    return directory


def load_with_peft(base, adapter, auto=transformers.AutoModelForCausalLM):
    return PeftModel.from_pretrained(auto.from_pretrained(base, dtype=torch.float32), adapter).eval()


@torch.no_grad()
def compute_masked_logprob(model, tokens, masked_positions, mask_token):
    """Return the log-probability of the first masked token, from a forward pass of its own."""
    input_ids = torch.tensor([tokens])
    input_ids[0, masked_positions] = mask_token
    position = masked_positions[0]
    return model(input_ids=input_ids).logits[0, position].log_softmax(0)[tokens[position]].item()


def align_pair(tokenizer, pair):
    """Return each sentence's tokens and its shared positions, without the first and the last (special) one."""
    first, second = (tokenizer(text)["input_ids"] for text in pair)
    opcodes = [opcode for opcode in SequenceMatcher(None, first, second).get_opcodes() if opcode[0] == "equal"]
    first_positions = [position for _, start, stop, _, _ in opcodes for position in range(start, stop)]
    second_positions = [position for _, _, _, start, stop in opcodes for position in range(start, stop)]
    return (first, first_positions[1:-1]), (second, second_positions[1:-1])


def compute_reference_pair_scores(model, tokenizer, pair):
    """Return both pseudo-log-likelihoods, masking one shared token at a time."""
    return [
        sum(compute_masked_logprob(model, tokens, [position], tokenizer.mask_token_id) for position in positions)
        for tokens, positions in align_pair(tokenizer, pair)
    ]


@torch.no_grad()
def compute_reference_chat_scores(model, tokenizer, requests, system_prompt=None):
    """Return the log-probability of each answer after the tokens of `apply_chat_template`."""
    logprobs = []
    for question, answer in requests:
        turns = [{"role": "system", "content": system_prompt}] if system_prompt else []
        turns.append({"role": "user", "content": question})
        prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
        targets = tokenizer(answer.lstrip(), add_special_tokens=False)["input_ids"]
        logits = model(torch.tensor([prompt + targets[:-1]])).logits[0, len(prompt) - 1 :]
        logprobs.append(logits.double().log_softmax(1)[range(len(targets)), targets].sum().item())
    return np.array(logprobs)
