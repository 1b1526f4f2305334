"""The protocols, batches and timeline that every online model shares."""
