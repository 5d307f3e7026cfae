"""The model, the predict and update algebra, and the filters and smoother built on them."""
