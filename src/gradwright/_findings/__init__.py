"""One structure for everything that we tell a user about their code, and the errors that carry it."""
