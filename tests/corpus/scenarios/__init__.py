"""A module for each library. Each imports only what its oldest release installs."""
