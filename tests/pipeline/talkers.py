"""Tiny chat models, and what transformers says that they answer."""

import torch
import transformers

from tests.tiny import build_model

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}<|eot_id|>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


def build_talker(folder, template=TEMPLATE, ends=True, **config):
    """Its end of turn is not its EOS. It writes letters, and with `ends` it ends its turn after a few."""
    build_model(folder, **{"num_hidden_layers": 1, "max_position_embeddings": 256} | config)
    (folder / "chat_template.jinja").write_text(template)
    model, tokenizer = load(folder)
    with torch.no_grad():
        for number, row in enumerate(model.lm_head.weight):
            text = tokenizer.decode([number])
            row *= -2 * ends if text == "<|eot_id|>" else text.isalpha()
    model.save_pretrained(folder)
    return folder


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder), transformers.AutoTokenizer.from_pretrained(folder)


def greedy_answer(folder, messages, max_tokens):
    """The text, and whether the model ended its turn."""
    model, tokenizer = load(folder)
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    end = tokenizer.convert_tokens_to_ids("<|eot_id|>")
    ids = model.generate(**prompt, max_new_tokens=max_tokens, do_sample=False, eos_token_id=end, pad_token_id=end)
    return tokenizer.decode(ids[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True), ids[0, -1] == end


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}
