"""The paper's tasks on symbols: k-hop induction and mixed-type prompts."""
