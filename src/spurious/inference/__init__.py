"""Computing model responses: the store, the cache, the scheduler and the budget."""
