"""The intermediate representation: ATen operators, scalars, `if`, loops and guards."""
