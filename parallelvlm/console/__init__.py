"""What the commands, the evaluation and the demo share: flags, messages and processes."""
