"""Has models answer a file of prompts, and saves their replies in chunks. It scores nothing."""
