"""`certificates="self"`: webhooks that make, share and renew their own certificate."""
