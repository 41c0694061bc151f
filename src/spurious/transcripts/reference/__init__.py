"""The reference suite: public sources under both labels, downloaded from their origins."""
