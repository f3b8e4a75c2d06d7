"""The searches for fusion groups, and the policy that accepts or rejects each."""
