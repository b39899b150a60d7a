"""The models for mixed-type prompts, which list named values and then ask about some of them."""
