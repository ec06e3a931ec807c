"""Generation: a cycle through a model, whose length depends on the ids that it makes."""
