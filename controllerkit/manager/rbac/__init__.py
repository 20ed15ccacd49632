"""The permissions that a manager needs: as Roles, and as a check at its start."""
