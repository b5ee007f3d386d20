"""Machine unlearning: removing knowledge from a model, and evaluating whether it is gone."""
