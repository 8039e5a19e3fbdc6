"""What the ops share: checks, backend choice, device facts, launching and tuning."""
