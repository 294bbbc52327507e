"""What the vLLM and llama.cpp routes share: both hand over queries and keys, and neither has a logsumexp."""
