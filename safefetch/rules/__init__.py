"""Every decision, each written once. Nothing here touches the network."""
