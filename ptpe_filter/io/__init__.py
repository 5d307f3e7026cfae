"""Users' files: saved models and filters, and logs."""
