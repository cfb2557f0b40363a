"""Labels and numbers for windows of recordings: the classifier, the regressor and pretraining."""
