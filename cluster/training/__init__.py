"""What trainers do to a model that serves: new weights and adapters, pauses and sleep."""
