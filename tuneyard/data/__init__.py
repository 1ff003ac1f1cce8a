"""From a user's file to the tokens that a model trains on."""
