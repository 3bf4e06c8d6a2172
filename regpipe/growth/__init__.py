"""How much a tumor pushed, and how much it invaded."""
