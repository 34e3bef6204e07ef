test('get-data', python, args: ['-B', files('get_data_test.py')], suite: 'scripts', timeout: 300)
test('bench', python, args: ['-B', files('bench_test.py')], suite: 'scripts', timeout: 120)
test('gpt2-tokens', python, args: ['-B', files('gpt2_tokens_test.py')], suite: 'scripts', timeout: 120)
if get_option('examples')
  test('cnn', python, args: ['-B', files('cnn_test.py'), examples['cnn']], suite: 'scripts', timeout: 300)
  if have_images
    test('pictures', python, args: ['-B', files('pictures_test.py'), examples['cnn'], examples['gan']], suite: 'scripts',
      timeout: 300)
  endif
  test('gpt2', python, args: ['-B', files('gpt2_test.py'), examples['gpt2']], suite: 'scripts', timeout: 300)
endif
