"""The prompt that `trace` builds."""

from hf_attn_scores.analysis.tracing import conversations, prompts


def prompt_for(tokenizer, context, question):
    return prompts.build_prompt(tokenizer, *conversations.chats_about(context, question, None, None))
