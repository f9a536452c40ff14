"""A trained model behind Gymnasium's interfaces."""
