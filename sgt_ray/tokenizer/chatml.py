"""ChatML, the chat template for a tokenizer that has none of its own."""

CHATML_TOKENS = ("<|im_start|>", "<|im_end|>")


def chatml(has_bos: bool) -> str:
    bos = "{{ bos_token }}" if has_bos else ""
    return bos + (
        "{% for message in messages %}"
        "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
        "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
    )
