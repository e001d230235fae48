"""What a page draws: the kinds of chart in `model`, and a module for each thing that is shown in them."""
