"""What happens before the first step: checks, the plan, caches and monitoring."""
