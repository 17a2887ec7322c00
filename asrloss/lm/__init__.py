"""Language models over tokens or words."""
