"""Controls that test which features a detector depends on, and the verdict that follows from them."""
