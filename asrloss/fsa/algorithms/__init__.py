"""Operations that make graphs from labels, or from other graphs."""
